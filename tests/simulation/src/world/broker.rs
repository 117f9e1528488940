//! A broker's machine, and the threads of its process as steps.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use allotment_api::{IntoProto, pb};
use allotment_engine::{Engine, Follower, ReadError, Session, Snapshot, Unavailable, Writer};
use allotment_journal::etcd::{Options, Space};
use allotment_journal::{Error, EtcdJournal, Journal};
use allotment_ledger::{Event, View};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use super::clock::{HOUR, Life, WAKING};
use super::disk::DiskJournal;
use super::etcd::{Link, PREFIX, REQUEST_BYTES};
use super::jobs::Stream;
use super::{Storage, World};
use crate::{Answer, Ms};

const LEASE: Duration = Duration::from_secs(2);
const FOLLOW_EVERY: Ms = 100;

pub(super) type Reply = Box<dyn FnOnce(&Rc<World>, Option<Answer>)>;
pub(super) type Answering = LocalBoxFuture<'static, Result<Answer, Unavailable>>;

#[derive(Default)]
pub(super) struct Machine {
    pub process: RefCell<Option<Rc<Process>>>,
    /// Until these times its calls do not reach the storage, its answers do not return, and no client reaches it.
    pub mute_until: Cell<Ms>,
    pub deaf_until: Cell<Ms>,
    pub hidden_until: Cell<Ms>,
}

pub(super) struct Process {
    pub life: Arc<Life>,
    pub engine: Arc<Engine>,
    /// Each agent's stream, by how often it has moved on.
    pub sessions: RefCell<BTreeMap<(String, usize), Session>>,
    pub pending: RefCell<Vec<(Answering, Reply)>>,
    /// Those on which agents get their jobs.
    pub streams: RefCell<Vec<Rc<Stream>>>,
    /// `None` while a step of its own is in progress.
    writer: RefCell<Option<Writer>>,
    snapshot: RefCell<Option<Snapshot>>,
    /// With a watcher, events are kept in memory. Without, they are read from the journal.
    _watched: Option<Box<dyn std::any::Any>>,
}

struct Nothing;

impl Follower for Nothing {
    fn lead(&self, _: &View) -> Result<(), Error> {
        Ok(())
    }

    fn follow(&self, _: &[Event], _: usize, _: Duration) {}
}

impl Machine {
    fn is_past(until: &Cell<Ms>) -> bool {
        World::current().is_none_or(|world| world.now() >= until.get())
    }

    pub fn reaches_storage(&self) -> bool {
        Self::is_past(&self.mute_until)
    }

    pub fn hears_storage(&self) -> bool {
        Self::is_past(&self.deaf_until)
    }

    pub fn is_visible(&self) -> bool {
        Self::is_past(&self.hidden_until)
    }

    pub fn running(&self) -> Option<Rc<Process>> {
        self.process.borrow().clone()
    }

    pub fn crash(&self) {
        self.process.take().inspect(|process| process.life.is_over.store(true, Relaxed));
    }

    pub fn send_replies(&self, world: &Rc<World>) {
        let Some(process) = self.running().filter(|process| process.life.frozen_for() == 0) else { return };
        for (mut answer, reply) in process.pending.take() {
            match (&mut answer).now_or_never() {
                Some(answer) => reply(world, answer.ok()),
                None => process.pending.borrow_mut().push((answer, reply)),
            }
        }
        process.streams.borrow_mut().retain(|stream| stream.step(&process, world));
    }
}

pub(super) fn boot(world: &Rc<World>, machine: usize) {
    let life = Arc::new(Life::new(world.time.clone(), machine));
    let journal: Box<dyn Journal> = match &world.storage {
        Storage::Disk(disk) => Box::new(DiskJournal::open(world, disk.clone(), life.clone())),
        Storage::Etcd(etcd) => {
            let space =
                Space::new(Arc::new(Link { etcd: etcd.clone(), life: life.clone() }), PREFIX, 2 * LEASE);
            let options =
                Options { request_bytes: REQUEST_BYTES, ..Options::new(machine.to_string(), LEASE, true) };
            Box::new(
                World::in_an_instant(|| EtcdJournal::open(space, options, || Ok(1)))
                    .expect("the journal opens"),
            )
        }
    };
    let (engine, writer) = Engine::new(journal, world.settings.clone(), world.keep_events, life.clone())
        .expect("it has a reader");
    let process = Rc::new(Process {
        life,
        _watched: world.one_in(2).then(|| Box::new(engine.feed.subscribe()) as _),
        engine,
        sessions: Default::default(),
        pending: RefCell::default(),
        streams: RefCell::default(),
        writer: RefCell::new(Some(writer)),
        snapshot: RefCell::default(),
    });
    world.machines[machine].process.replace(Some(process.clone()));
    process.after(world, 0, Process::tick);
    process.after(world, 0, Process::follow);
}

impl Process {
    /// Unless it has died. If it is frozen then, once it thaws.
    pub fn after(
        self: &Rc<Self>,
        world: &World,
        delay: Ms,
        step: impl FnOnce(&Rc<Self>, &Rc<World>) + 'static,
    ) {
        let process = self.clone();
        world.after(delay, move |world| match process.life.frozen_for() {
            _ if !process.life.goes_on() => {}
            0 => step(&process, world),
            // Its threads wake, and read their sockets, in any order.
            frozen => process.after(world, frozen + world.between(0..WAKING), step),
        });
    }

    fn tick(self: &Rc<Self>, world: &Rc<World>) {
        let (rest, snapshot) = self.engine.tick().now_or_never().expect("nobody holds the lock");
        if snapshot.is_some() {
            world.count("a snapshot");
            self.snapshot.replace(snapshot);
        }
        if world.one_in(2) {
            self.snapshot.borrow_mut().take_if(|snapshot| !snapshot.would_wait() && !snapshot.step());
        }
        self.after(world, (rest.as_millis() as Ms).max(1), Self::tick);
        self.wake_writer(world);
    }

    pub fn wake_writer(self: &Rc<Self>, world: &World) {
        self.after(world, world.between(0..3), |process, world| {
            let Some(mut writer) = process.writer.borrow_mut().take_if(|it| it.leads() && it.has_work())
            else {
                return;
            };
            if let Some(round) = writer.begin(Duration::ZERO) {
                writer.finish(round, &Nothing);
            }
            process.end_step(world, writer);
        });
    }

    fn follow(self: &Rc<Self>, world: &Rc<World>) {
        let mut writer = self.writer.take().expect("it has one step at a time");
        if let Err(fatal) = writer.stand_by(&Nothing) {
            world.history.borrow_mut().blame("Durable", format!("a broker gave up: {fatal}"));
        }
        let epoch = self.engine.feed.head().epoch;
        if writer.leads() && self.life.goes_on() && epoch > world.epoch.get() {
            world.epoch.set(epoch);
            world.history.borrow_mut().note_outage(world.now(), world.now());
            world.count(if self.life.machine > 0 { "a failover" } else { "a start" });
        }
        self.end_step(world, writer);
    }

    fn end_step(self: &Rc<Self>, world: &Rc<World>, writer: Writer) {
        if !writer.leads() {
            self.after(world, FOLLOW_EVERY, Self::follow);
        } else if self.life.goes_on() {
            let mut cursor = world.scribe.get();
            // Only a deposed leader, whose successor has been read, can find its events gone.
            _ = self.show_events(world, &mut cursor);
            world.scribe.set(cursor);
            self.wake_writer(world);
        }
        self.writer.replace(Some(writer));
    }

    /// As a watch does.
    pub fn show_events(&self, world: &World, cursor: &mut u64) -> Result<(), ReadError> {
        let (feed, last) = (&self.engine.feed, self.engine.feed.head().last_seq);
        while *cursor <= last {
            let (from, run) = (*cursor, World::in_an_instant(|| feed.blocking_read(*cursor))?);
            for event in run.iter().filter(|event| (from..=last).contains(&event.seq)) {
                world.history.borrow_mut().wall_clock.insert(event.seq, event.unix_ms);
                if !world.agents.is_empty() {
                    world.stored_events.borrow_mut().entry(event.seq).or_insert_with(|| event.clone());
                }
                let event = pb::Event { unix_ms: event.unix_ms % HOUR, ..event.into_proto() };
                world.history.borrow_mut().see(cursor, world.now(), event);
            }
            if *cursor == from {
                world
                    .history
                    .borrow_mut()
                    .blame("Durable", format!("event {from} was published, and is not there"));
                break;
            }
        }
        Ok(())
    }
}
