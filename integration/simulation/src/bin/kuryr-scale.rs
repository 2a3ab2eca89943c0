//! Usage: kuryr-scale PROGRAM [--real-api] NODES...

use anyhow::{Context, Result};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).peekable();
    let program = arguments.next().context("usage: kuryr-scale PROGRAM [--real-api] NODES...")?;
    let has_real_api = arguments.next_if_eq("--real-api").is_some();
    let mut runs = Vec::new();
    for nodes in arguments {
        let nodes = nodes.parse::<usize>().ok().filter(|it| it % 5 == 0 && *it > 0);
        let nodes = nodes.context("a number of nodes must be a multiple of 5")?;
        runs.push(kuryr_simulation::scale::measure(&program, nodes, has_real_api).await?);
    }
    for (row, (name, _)) in runs.first().into_iter().flatten().enumerate() {
        println!("| {name} | {} |", Vec::from_iter(runs.iter().map(|run| run[row].1.as_str())).join(" | "));
    }
    Ok(())
}
