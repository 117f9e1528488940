//! Runs the commands of jobs and steps on a node.
//!
//! ```text
//! agent ── keeper ── command ── …
//! ```
//!
//! A keeper runs as the job's user, in a session of its own, and outlives the agent. It has one command at a time, whose
//! deadlines it enforces and whose ending it writes to its file. It then takes that user's next task, so a task costs one
//! process. The agent, or a later one, speaks to it through a socket in the agent's private directory.

mod conversation;
pub(crate) mod keeper;
mod launch;
pub mod log;
mod step;
mod user;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use allotment_proto::pb;
pub use conversation::{Conversation, Ends, FRAME_BYTES, Link, pump};
use futures_util::{Sink, SinkExt, Stream, StreamExt, future::ready};
pub use launch::{files_left_by, output_path};
use prost::Message;
use prost::bytes::Bytes;
use tokio::io::AsyncWriteExt;
use tokio_util::codec::LengthDelimitedCodec;

/// The keeper's `argv[0]`. Its arguments are its user, its mark, the directory of logs, and `root` if it may be root. Its
/// standard input is its listening socket, and its standard output its file.
pub const KEEPER_NAME: &str = "allot-job-keeper";
/// Names the abstract socket on which a job's processes ask their agent for steps.
pub const STEP_SOCKET_VARIABLE: &str = "ALLOT_STEP_SOCKET";
/// How the reason of an ending begins, by which `allot exec` chooses its status. In any reason, the job's own text comes
/// only after a quote or a colon: a node that fails every task is drained with what stands before those.
pub const CANNOT_FIND: &str = "cannot find the program";
pub const CANNOT_START: &str = "cannot start the program";

/// Holds the largest work with the largest allocation.
const LONGEST_MESSAGE: usize = 16 << 20;
/// Of each half of a keeper's file.
const HALF: usize = 2048;

/// From the agent. The keeper's only answer is a `pb::Ending`. These are messages, since an upgrade leaves keepers running.
#[derive(Clone, Message)]
pub struct Note {
    #[prost(message, optional, boxed, tag = 1)]
    pub start: Option<Box<Start>>,
    #[prost(message, optional)]
    pub deadlines: Option<pb::order::Deadlines>,
    #[prost(int32)]
    pub signal: i32,
    /// From here on, this connection carries the frames of the step's client.
    #[prost(bool)]
    pub is_relay: bool,
    /// The signal goes to the command alone.
    #[prost(bool)]
    pub spares_children: bool,
}

#[derive(Clone, Message)]
pub struct Start {
    #[prost(message, required, tag = 1)]
    pub allocation: pb::Allocation,
    #[prost(string)]
    pub node: String,
    #[prost(message, optional)]
    pub assignment: Option<pb::Assignment>,
    /// Encoded. A step has its own.
    #[prost(bytes)]
    pub work: Vec<u8>,
    #[prost(message, optional)]
    pub step: Option<pb::Step>,
    #[prost(int64, optional)]
    pub patience_ms: Option<i64>,
    /// On a node that confines, the JSON of a `Confinement` and its `Opened`.
    #[prost(bytes)]
    pub cgroup: Vec<u8>,
    /// The node's, if it lists them in the order of the bus.
    #[prost(message, repeated)]
    pub cards: Vec<pb::GpuDevice>,
    #[prost(string)]
    pub step_socket: String,
    /// Where `allot` is.
    #[prost(string)]
    pub program: String,
    /// The keeper's, after which it names its temporary files.
    #[prost(uint64)]
    pub mark: u64,
}

/// The first half of a keeper's file. The agent writes it before the keeper is told to start anything, so no later agent
/// starts the same again. The second half is for the ending.
#[derive(Clone, Message)]
pub struct KeeperFile {
    #[prost(string, tag = 1)]
    pub allocation_id: String,
    /// 0 for the command of a task.
    #[prost(uint64)]
    pub step: u64,
    #[prost(string)]
    pub boot_id: String,
    #[prost(uint64)]
    pub mark: u64,
    #[prost(int32)]
    pub pid: i32,
    #[prost(string)]
    pub log: String,
}

impl KeeperFile {
    /// It fills both halves, so that a full disk cannot keep the ending out.
    pub fn write(&self, file: &File) -> io::Result<()> {
        let mut bytes = self.encode_length_delimited_to_vec();
        bytes.resize(2 * HALF, 0);
        file.write_all_at(&bytes, 0)
    }

    pub fn read(file: &File) -> Option<(Self, Option<pb::Ending>)> {
        let mut bytes = [0; 2 * HALF];
        file.read_exact_at(&mut bytes, 0).ok()?;
        let record =
            Self::decode_length_delimited(&bytes[..HALF]).ok().filter(|it| !it.allocation_id.is_empty())?;
        let ending = pb::Ending::decode_length_delimited(&bytes[HALF..]).ok();
        Some((record, ending.filter(|it| it.state() != pb::JobState::Unspecified)))
    }
}

fn write_ending(file: &File, ending: &pb::Ending) -> io::Result<()> {
    file.write_all_at(&ending.encode_length_delimited_to_vec(), HALF as u64)
}

/// With words for the user.
pub fn ending(state: pb::JobState, reason: &str) -> pb::Ending {
    let reason = allotment_resources::text::clip(reason, HALF / 2);
    pb::Ending { state: state.into(), reason, ..Default::default() }
}

/// The two directions of a socket that carries messages, each after its length. The stream ends at a garbled one.
pub fn messages<S: Message, R: Message + Default>(
    socket: tokio::net::UnixStream,
) -> (impl Sink<S, Error = io::Error> + Unpin + Send, impl Stream<Item = R> + Unpin + Send) {
    let (codec, (reader, writer)) =
        (*LengthDelimitedCodec::builder().max_frame_length(LONGEST_MESSAGE), socket.into_split());
    (
        codec.new_write(writer).with(|message: S| ready(Ok(Bytes::from(message.encode_to_vec())))),
        codec.new_read(reader).scan((), |(), bytes| ready(bytes.ok().and_then(|it| R::decode(it).ok()))),
    )
}

/// The same for the keeper, which has no runtime. It reads no further than the message.
fn receive(socket: &mut impl Read) -> io::Result<Note> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut bytes = vec![0; (u32::from_be_bytes(length) as usize).min(LONGEST_MESSAGE)];
    socket.read_exact(&mut bytes)?;
    Ok(Note::decode(&bytes[..])?)
}

fn framed(message: &impl Message) -> Vec<u8> {
    [&(message.encoded_len() as u32).to_be_bytes()[..], &message.encode_to_vec()].concat()
}

/// Tells a step's keeper that a new connection is for the frames of its client.
pub async fn begin_relay(socket: &mut tokio::net::UnixStream) -> io::Result<()> {
    socket.write_all(&framed(&Note { is_relay: true, ..Note::default() })).await
}
