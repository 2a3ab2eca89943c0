//! Usage: kuryr-scale PROGRAM NODES...

use anyhow::{Context, Result};

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let program = arguments.next().context("usage: kuryr-scale PROGRAM NODES...")?;
    let mut runs = Vec::new();
    for nodes in arguments {
        let nodes = nodes.parse::<usize>().ok().filter(|it| it % 5 == 0 && *it > 0);
        let nodes = nodes.context("a number of nodes must be a multiple of 5")?;
        runs.push(kuryr_simulation::scale::measure(&program, nodes).await?);
    }
    for (row, (name, _)) in runs.first().into_iter().flatten().enumerate() {
        println!("| {name} | {} |", Vec::from_iter(runs.iter().map(|run| run[row].1.as_str())).join(" | "));
    }
    Ok(())
}
