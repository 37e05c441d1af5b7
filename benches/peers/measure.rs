//! Times commands side by side, and prints how they compare.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::ROOT;

const MIN_ROUNDS: usize = 5;

pub struct Cost {
    pub seconds: f64,
    pub megabytes: f64,
    /// The time of each round.
    rounds: Vec<f64>,
}

pub fn shell(script: &str) -> String {
    let output = Command::new("sh")
        .args(["-ec", script])
        .env("T", format!("{ROOT}/testlibs"))
        .output()
        .expect("a shell");
    assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

pub fn make(product: &str, script: &str) {
    if !Path::new(product).exists() {
        shell(script);
    }
}

pub fn measure<const N: usize>(commands: [&str; N]) -> [Cost; N] {
    measure_for(Duration::from_secs(4), commands)
}

/// Each command's median wall time, and its peak memory in a run that also warms up. The commands
/// take turns, so that a drift in the machine's speed affects them alike.
pub fn measure_for<const N: usize>(least: Duration, commands: [&str; N]) -> [Cost; N] {
    let mut results = commands.map(|command| (once(command).megabytes, Vec::new()));
    let start = Instant::now();
    for round in 0.. {
        if round >= MIN_ROUNDS && start.elapsed() > least {
            break;
        }
        results
            .iter_mut()
            .zip(commands)
            .for_each(|((_, times), command)| times.push(run(&[], command)));
    }
    results.map(|(megabytes, mut times)| {
        let rounds = times.iter().map(Duration::as_secs_f64).collect();
        times.sort();
        Cost { seconds: times[times.len() / 2].as_secs_f64(), megabytes, rounds }
    })
}

pub fn once(command: &str) -> Cost {
    let seconds = run(&["/usr/bin/time", "-f", "%M", "-o", "peak"], command).as_secs_f64();
    let kibibytes = shell("cat peak").parse::<f64>().expect("GNU time's figure");
    Cost { seconds, megabytes: kibibytes * 1024.0 / 1e6, rounds: vec![seconds] }
}

fn run(prefix: &[&str], command: &str) -> Duration {
    let mut words = prefix.iter().copied().chain(command.split_whitespace());
    let mut process = Command::new(words.next().expect("a command"));
    process.args(words).env_remove("LD_LIBRARY_PATH").env("DEBUGINFOD_URLS", "");
    // sprof runs only with this.
    process.envs(command.starts_with("sprof").then_some(("LD_PRELOAD", "./shim.so")));
    let start = Instant::now();
    let status = process.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "this failed or is not installed: {command:.200}"
    );
    start.elapsed()
}

/// The quartiles of the rounds' ratios.
fn ratios(above: &Cost, below: &Cost) -> [f64; 3] {
    let mut ratios: Vec<_> = above.rounds.iter().zip(&below.rounds).map(|(a, b)| a / b).collect();
    ratios.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| ratios[ratios.len() * quarter / 4])
}

pub fn compare(name: &str, ours: &Cost, theirs: &Cost, target: Option<f64>) {
    let [ours_text, theirs_text] = [ours, theirs]
        .map(|cost| format!("{:.1} ms {:4.0} MB", 1e3 * cost.seconds, cost.megabytes));
    let [low, ratio, high] = ratios(theirs, ours);
    let line =
        format!("{name:34} {ours_text:>20} {theirs_text:>20} {ratio:7.2}x ({low:.2} to {high:.2})");
    match target {
        Some(target) => verdict(&line, &format!("{target}x"), ratio >= target),
        None => println!("{line}"),
    }
}

pub fn verdict(line: &str, target: &str, is_met: bool) {
    println!("{line:104}  {target}: {}", if is_met { "met" } else { "MISSED" });
}

pub fn slowdown(name: &str, with: &Cost, alone: &Cost, most: Option<f64>) {
    let [low, median, high] = ratios(with, alone);
    let line = format!(
        "{name:34} {:.2} s against {:.2} s: {median:.3}x ({low:.3} to {high:.3}), {} rounds",
        with.seconds,
        alone.seconds,
        with.rounds.len()
    );
    match most {
        Some(most) => verdict(&line, &format!("at most {most}x"), median <= most),
        None => println!("{line}"),
    }
}
