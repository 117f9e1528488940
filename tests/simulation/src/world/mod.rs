//! A cluster on one thread and a virtual clock: real engines and journals' logic, among simulated machines.
//!
//! A call on a disk or on etcd takes time by running the rest of the world from inside that call. So crashes,
//! takeovers and other calls fall between any two steps of a commit.

mod broker;
mod chaos;
mod clients;
mod clock;
mod disk;
mod etcd;
mod jobs;
mod serve;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use allotment_ledger::{Event, Policy, QueuePolicy, Settings, View};
use broker::Machine;
use clock::Time;
use rand::{RngExt, SeedableRng};

use crate::{Coverage, Dice, History, Ms, NODES, Rules, Violation, audit};

/// Faults strike until then.
const STORM: Ms = 20_000;
/// Calls go on until then, so that recovery is judged too.
const CALM: Ms = STORM + 12_000;
/// For the last calls to be answered.
const LAST_ANSWERS: Ms = 1000;

type Action = Box<dyn FnOnce(&Rc<World>)>;

thread_local! {
    static WORLD: RefCell<Option<Rc<World>>> = const { RefCell::new(None) };
}

enum Storage {
    Disk(Arc<Mutex<disk::Disk>>),
    Etcd(Arc<Mutex<etcd::Etcd>>),
}

struct World {
    time: Arc<Time>,
    dice: RefCell<Dice>,
    /// By time, and then by the order of scheduling.
    agenda: RefCell<BTreeMap<(Ms, u64), Action>>,
    scheduled: Cell<u64>,
    history: RefCell<History>,
    coverage: RefCell<Coverage>,
    settings: Settings,
    keep_events: u64,
    storage: Storage,
    machines: Vec<Machine>,
    /// The highest that a broker has served under.
    epoch: Cell<u64>,
    /// The cursor of a watcher that is never late, so that the auditor has every event.
    scribe: Cell<u64>,
    last_answer: Cell<Ms>,
    /// With jobs, agents and an operator go on past the calm, until the jobs have ended.
    calls_end: Cell<Ms>,
    /// By node. A seed without jobs has none.
    agents: Vec<jobs::Agent>,
    /// Some states that were served, and all events as they are stored. Both are by the event's number.
    views: RefCell<BTreeMap<u64, View>>,
    stored_events: RefCell<BTreeMap<u64, Event>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("nothing has panicked")
}

/// Runs one seed, and audits it. Equal seeds give equal histories.
pub fn simulate(seed: u64) -> (History, Result<Coverage, Violation>) {
    let world = Rc::new(World::new(seed));
    WORLD.set(Some(world.clone()));
    (0..world.machines.len()).for_each(|at| broker::boot(&world, at));
    clients::start(&world);
    chaos::start(&world);
    if !world.agents.is_empty() {
        jobs::start(&world);
    }
    while world.now() < world.calls_end.get() + LAST_ANSWERS {
        world.run_until(world.now() + LAST_ANSWERS);
    }
    WORLD.set(None);
    world.agenda.take();
    jobs::compare_replays(&world);

    let (mut history, Settings { suspect_after, wait_grace, max_allocations, max_waiting, .. }) =
        (world.history.take(), world.settings.clone());
    if world.last_answer.get() < CALM - 1000 {
        history.blame("Recovery", format!("nothing was answered after {} ms", world.last_answer.get()));
    }
    let rules = Rules {
        suspect_after: suspect_after.as_millis() as Ms,
        wait_grace: wait_grace.as_millis() as Ms,
        review_within: 300,
        max_allocations: max_allocations as usize,
        max_waiting: max_waiting as usize,
    };
    let verdict =
        audit(&history, &rules).map(|judged| judged.into_iter().chain(world.coverage.take()).collect());
    (history, verdict)
}

impl World {
    fn new(seed: u64) -> Self {
        let mut dice = Dice::seed_from_u64(seed);
        let (storage, brokers) = match seed % 3 {
            0 => (Storage::Disk(Arc::default()), 1),
            more => (Storage::Etcd(Arc::default()), 1 + more),
        };
        let is_tight = dice.random_ratio(1, 5);
        // A ledger without jobs takes other paths.
        let has_jobs = seed.is_multiple_of(2);
        let settings = Settings {
            suspect_after: Duration::from_millis(1500),
            lost_after: Duration::from_secs(3),
            notice: Duration::from_millis(dice.random_range(0..400)),
            wait_grace: Duration::from_millis(1200),
            max_allocations: if is_tight { 10 } else { 1000 },
            max_waiting: if is_tight { 3 } else { 1000 },
            policy: Policy::ALL[dice.random_range(0..Policy::ALL.len())],
            queue_policy: QueuePolicy::ALL[dice.random_range(0..QueuePolicy::ALL.len())],
            keep_jobs: if seed.is_multiple_of(8) { 3 } else { 1000 },
            ..Settings::default()
        };
        Self {
            time: Arc::default(),
            keep_events: dice.random_range(10..200),
            dice: RefCell::new(dice),
            agenda: RefCell::default(),
            scheduled: Cell::new(0),
            history: RefCell::default(),
            coverage: RefCell::default(),
            settings,
            storage,
            machines: (0..brokers).map(|_| Machine::default()).collect(),
            epoch: Cell::new(0),
            scribe: Cell::new(1),
            last_answer: Cell::new(0),
            calls_end: Cell::new(CALM),
            agents: (0..NODES).filter(|_| has_jobs).map(|_| jobs::Agent::default()).collect(),
            views: RefCell::default(),
            stored_events: RefCell::default(),
        }
    }

    /// `None` on the thread that reads ahead during a replay, for which no time passes and nothing fails.
    fn current() -> Option<Rc<Self>> {
        WORLD.with_borrow(Clone::clone)
    }

    /// What `read` asks of a journal takes no time, and does not fail.
    fn in_an_instant<T>(read: impl FnOnce() -> T) -> T {
        let (world, result) = (WORLD.take(), read());
        WORLD.set(world);
        result
    }

    fn now(&self) -> Ms {
        self.time.ms()
    }

    fn between(&self, range: Range<Ms>) -> Ms {
        self.dice.borrow_mut().random_range(range)
    }

    fn one_in(&self, chances: Ms) -> bool {
        self.between(0..chances) == 0
    }

    /// Whether a small fault, which `name` counts, strikes here.
    fn mishap(&self, one_in: Ms, name: &str) -> bool {
        let strikes = self.now() < STORM && self.one_in(one_in);
        if strikes {
            self.count(name);
        }
        strikes
    }

    fn count(&self, name: &str) {
        *self.coverage.borrow_mut().entry(name.to_owned()).or_default() += 1;
    }

    fn after(&self, delay: Ms, action: impl FnOnce(&Rc<Self>) + 'static) {
        let order = self.scheduled.replace(self.scheduled.get() + 1);
        self.agenda.borrow_mut().insert((self.now() + delay, order), Box::new(action));
    }

    fn run_until(self: &Rc<Self>, end: Ms) {
        loop {
            self.machines.iter().for_each(|machine| machine.send_replies(self));
            let next = self
                .agenda
                .borrow_mut()
                .first_entry()
                .filter(|it| it.key().0 <= end)
                .map(|it| it.remove_entry());
            let Some(((at, _), action)) = next else { break };
            self.time.advance_to(at);
            action(self);
        }
        self.time.advance_to(end);
    }
}
