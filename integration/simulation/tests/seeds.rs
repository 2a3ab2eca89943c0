//! Runs the scenarios, each seed in a process of its own, in which nothing but the seed is random.
//!
//! `KURYR_SEEDS=FIRST..END` chooses the seeds of `faults`. A failure prints the command that replays it with a log.

use std::{
    cell::Cell,
    env,
    ops::Range,
    process::{Command, exit},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
};

use kuryr_simulation::scenarios::{self, ownership, recovery, tenants};
use parking_lot::Mutex;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Takes the place of the C library's, so that hash maps and `select!` have the same order in every run.
#[expect(unsafe_code, reason = "there is no other way to seed the standard library's hasher")]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, length: usize, _flags: u32) -> isize {
    thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });
    let mut dice = fastrand::Rng::with_seed(CALLS.replace(CALLS.get() + 1));
    // SAFETY: the caller gives room for `length` bytes.
    (0..length).for_each(|at| unsafe { buffer.add(at).write(dice.u8(..)) });
    length as isize
}

#[test]
#[ignore = "the other tests start it"]
fn replay() {
    let order = env::var("KURYR_REPLAY").expect("KURYR_REPLAY='SCENARIO SEED'");
    let (scenario, seed) = order.split_once(' ').map(|(name, seed)| (name, seed.parse().unwrap())).unwrap();
    if env::var("KURYR_QUIET").is_err() {
        let clock: fn(&mut fmt::format::Writer) -> std::fmt::Result = |out| {
            write!(
                out,
                "{:.3}",
                kuryr_runtime::process::clock::now().to_zoned(jiff::tz::TimeZone::UTC).time()
            )
        };
        let targets = Targets::new()
            .with_default(tracing::Level::INFO)
            .with_target("kuryr_simulation", tracing::Level::DEBUG);
        tracing_subscriber::registry()
            .with(fmt::layer().with_timer(clock).with_target(false))
            .with(targets)
            .init();
    }
    // The queues survive a panic, and the test must not.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        exit(1);
    }));
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, async {
        match scenario {
            "faults" => scenarios::faults(seed).await,
            "failover" => scenarios::failover(seed).await,
            "empty_lists" => scenarios::empty_lists(seed).await,
            "lost_state" => scenarios::lost_state(seed).await,
            "forged_records" => ownership::forged_records(seed).await,
            "broken_at_takeover" => ownership::broken_at_takeover(seed).await,
            "beside_the_original" => ownership::beside_the_original(seed).await,
            "reinstalled" => ownership::reinstalled(seed).await,
            "orphans_of_two_replicas" => ownership::orphans_of_two_replicas(seed).await,
            "restored_etcd" => recovery::restored_etcd(seed).await,
            "first_guardrail" => scenarios::guardrails::first_guardrail(seed).await,
            "late_policy" => recovery::late_policy(seed).await,
            "late_label" => recovery::late_label(seed).await,
            "late_version" => recovery::late_version(seed).await,
            "greedy_tenant" => tenants::greedy_tenant(seed).await,
            "shared_addresses" => tenants::shared_addresses(seed).await,
            "stalled_service" => tenants::large_service(seed, false).await,
            "crawling_service" => tenants::large_service(seed, true).await,
            "large_policy" => tenants::large_policy(seed).await,
            "mirror_of_another" => tenants::mirror_of_another(seed).await,
            "restored_unseen" => recovery::restored_unseen(seed).await,
            "broken_job" => recovery::broken_job(seed).await,
            "hostile_tenant" => tenants::hostile_tenant(seed).await,
            "full_quotas" => tenants::full_quotas(seed).await,
            "meddling_administrator" => tenants::meddling_administrator(seed).await,
            other => panic!("there is no scenario {other}"),
        }
    });
    match outcome {
        Ok(digest) => eprintln!("{digest:x}"),
        Err(error) => panic!("{error:#}"),
    }
}

/// Gives the digest.
fn run(scenario: &str, seed: u64) -> Result<String, String> {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["replay", "--exact", "--ignored", "--nocapture"])
        .env("KURYR_REPLAY", format!("{scenario} {seed}"));
    // Reading the system's certificates would take longer than the seed.
    let output = command
        .env("KURYR_QUIET", "1")
        .env("SSL_CERT_FILE", "/dev/null")
        .env_remove("SSL_CERT_DIR")
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stderr).into_owned();
    let replay = "cargo test --workspace --test seeds replay -- --ignored --nocapture";
    if output.status.success() {
        Ok(said)
    } else {
        Err(format!("KURYR_REPLAY='{scenario} {seed}' {replay}\n{said}"))
    }
}

fn run_all(scenario: &str, seeds: Range<u64>) {
    let (next, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let work = || {
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|seed| *seed < seeds.end)
        {
            // Thousands of seeds take long, so a failure is shown at once.
            let failure = run(scenario, seed).err().inspect(|failure| eprintln!("{failure}"));
            failures.lock().extend(failure);
        }
    };
    thread::scope(|scope| {
        (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work)))
    });
    let failures = failures.into_inner();
    assert!(
        failures.is_empty(),
        "{} of {} seeds failed:\n{}",
        failures.len(),
        seeds.count(),
        failures.join("\n")
    );
}

#[test]
fn faults_break_no_invariant_and_leak_nothing() {
    let seeds = env::var("KURYR_SEEDS").unwrap_or("0..200".into());
    let (first, end) = seeds.split_once("..").expect("KURYR_SEEDS=FIRST..END");
    run_all("faults", first.parse().unwrap()..end.parse().unwrap());
}

#[test]
fn a_seed_makes_the_same_calls_at_the_same_times_in_every_run() {
    let [first, again, other] = [1, 1, 2].map(|seed| run("faults", seed).unwrap());
    assert_eq!(first, again);
    assert_ne!(first, other);
}

#[test]
fn work_resumes_within_ten_seconds_of_a_kill_and_one_of_a_stop() {
    run_all("failover", 0..6);
}

#[test]
fn an_api_server_that_lists_nothing_gets_nothing_deleted() {
    run_all("empty_lists", 0..2);
}

#[test]
fn a_wiped_or_restored_etcd_starts_no_mass_deletion_until_the_operator_consents() {
    run_all("lost_state", 0..8);
}

#[test]
fn a_forged_record_gets_nothing_changed_that_is_another_s() {
    run_all("forged_records", 0..2);
}

#[test]
fn the_original_s_broken_load_balancer_is_rebuilt_and_keeps_its_floating_ip() {
    run_all("broken_at_takeover", 0..2);
}

#[test]
fn no_replica_starts_beside_the_original_and_no_decoy_is_left() {
    run_all("beside_the_original", 0..6);
}

#[test]
fn a_cluster_that_has_lost_its_leases_is_not_taken_for_the_original_s() {
    run_all("reinstalled", 0..2);
}

#[test]
fn the_deletion_limit_counts_the_floating_ips_of_all_replicas() {
    run_all("orphans_of_two_replicas", 0..2);
}

#[test]
fn changes_take_effect_within_a_minute_of_a_restore_of_etcd() {
    run_all("restored_etcd", 0..8);
}

#[test]
fn pods_get_ports_after_a_job_has_panicked_or_hung() {
    run_all("broken_job", 0..2);
}

#[test]
fn beside_a_hostile_tenant_others_pods_start_and_their_namespaces_go() {
    run_all("hostile_tenant", 0..2);
}

#[test]
fn a_full_quota_pins_no_freed_port() {
    run_all("full_quotas", 0..2);
}

#[test]
fn a_changed_port_is_not_reused_and_an_opened_pod_is_closed_again() {
    run_all("meddling_administrator", 0..2);
}

#[test]
fn a_cluster_policy_cuts_no_allowed_connection_as_it_comes_and_goes() {
    run_all("first_guardrail", 0..2);
}

#[test]
fn a_pod_that_overtakes_its_policy_starts_isolated() {
    run_all("late_policy", 0..2);
}

#[test]
fn a_waiting_pod_starts_isolated_by_a_label_that_the_watch_has_yet_to_show() {
    run_all("late_label", 0..2);
}

#[test]
fn a_version_read_before_a_restore_resumes_no_watch() {
    run_all("late_version", 0..6);
}

#[test]
fn no_namespace_takes_the_last_of_a_quota() {
    run_all("greedy_tenant", 0..2);
}

#[test]
fn a_fixed_address_stays_with_its_first_namespace() {
    run_all("shared_addresses", 0..2);
}

#[test]
fn a_large_service_whose_pools_are_pending_is_told_so_and_can_be_deleted() {
    run_all("stalled_service", 0..1);
    run_all("crawling_service", 0..1);
}

#[test]
fn a_large_policy_never_shuts_its_allowed_pod_out() {
    run_all("large_policy", 0..2);
}

#[test]
fn a_mirror_pod_with_another_pod_s_uid_frees_only_its_own_port() {
    run_all("mirror_of_another", 0..1);
}

#[test]
fn a_replica_that_starts_after_a_restore_gives_out_no_port_with_other_groups() {
    run_all("restored_unseen", 0..2);
}
