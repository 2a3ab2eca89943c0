//! What the operator is told, and what their mistakes do.

mod explain;
mod flows;
mod rollouts;
mod status;

use kuryr_integration::{
    command::kuryr,
    wait::{such_that, within},
};

/// Waits until `kuryr status` fails, and says all of this.
#[track_caller]
fn status_says(words: &[&str]) {
    let outcome = within(90, &format!("status fails with {words:?}"), || {
        such_that(kuryr("status").outcome(), |it| {
            it.code == Some(1)
                && words.iter().all(|word| it.stdout.contains(word) || it.stderr.contains(word))
        })
    });
    println!("{}{}", outcome.stdout, outcome.stderr);
}

#[track_caller]
fn await_well() {
    assert!(kuryr("status --wait --timeout 3m").run().ends_with("All is well."));
}
