//! Linux's batch scheduling for the broker, only while it is what keeps the machine busy.
//!
//! A thread that wakes usually takes the core from the one that woke it. Where the broker's threads outnumber the
//! cores, they so interrupt each other, and cores fall idle; `SCHED_BATCH` stops that, and gains a sixth on two
//! cores. Beside other busy programs it would make every call wait for their time slices.

use std::time::{Duration, Instant};

use nix::libc::{
    SCHED_BATCH, SCHED_OTHER, c_int, pid_t, sched_getscheduler, sched_param, sched_setscheduler,
};
use nix::time::ClockId;

/// Of all the CPU time that the broker may use. If waiting for rivals takes it below this, it goes back.
const BUSY_SHARE: f64 = 0.6;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A policy that the operator has chosen stays. A kernel that refuses costs only speed.
pub fn when_busy() {
    #[allow(unsafe_code, reason = "it takes a number, and no safe wrapper has it")]
    if unsafe { sched_getscheduler(0) } == SCHED_OTHER {
        std::thread::spawn(follow_load);
    }
}

fn follow_load() -> Option<()> {
    let cores = f64::from(rustix::thread::sched_getaffinity(None).ok()?.count());
    let used = || ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok().map(Duration::from);
    let mut policy = SCHED_OTHER;
    loop {
        let (began, before) = (Instant::now(), used()?);
        std::thread::sleep(LOOK_EVERY);
        let share = (used()? - before).div_duration_f64(began.elapsed()) / cores;
        let wanted = if share >= BUSY_SHARE { SCHED_BATCH } else { SCHED_OTHER };
        if std::mem::replace(&mut policy, wanted) != wanted {
            let threads = std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
            threads.filter_map(|it| it.file_name().to_str()?.parse().ok()).for_each(|id| set(id, policy));
        }
    }
}

#[allow(unsafe_code, reason = "it reads only the struct, which is all integers, and no safe wrapper has it")]
fn set(thread: pid_t, policy: c_int) {
    unsafe { sched_setscheduler(thread, policy, &std::mem::zeroed::<sched_param>()) };
}
