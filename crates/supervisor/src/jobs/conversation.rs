//! The frames between a step's client and its keeper. Each end keeps what it has sent until the other has taken it, so
//! the broker or the agent between them may restart, and no byte is lost or repeated.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read};

use allotment_proto::pb::Frame;
use futures_util::{Sink, SinkExt, StreamExt, stream::BoxStream};
use tokio::sync::mpsc::{self, Receiver, Sender, UnboundedReceiver, UnboundedSender};

pub const FRAME_BYTES: usize = 32 << 10;
/// Of frames that are sent and not yet taken. They fit a stream's window at the broker, so a slow reader holds no relay up.
const WINDOW: usize = 16;

/// One connection to the other end.
pub struct Link {
    pub sender: UnboundedSender<Frame>,
    pub receiver: BoxStream<'static, Frame>,
}

impl Link {
    /// A task of its own feeds `sink`, so that reading never waits for writing.
    pub fn new(
        mut sink: impl Sink<Frame> + Unpin + Send + 'static,
        receiver: BoxStream<'static, Frame>,
    ) -> Self {
        let (sender, mut frames) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            while let Some(frame) = frames.recv().await
                && sink.send(frame).await.is_ok()
            {}
        });
        Self { sender, receiver }
    }
}

pub struct Conversation {
    outgoing: Option<Receiver<Frame>>,
    incoming: Sender<Frame>,
    urgent_out: UnboundedReceiver<Frame>,
    urgent_in: Box<dyn Fn(Frame) + Send>,
    unacknowledged: VecDeque<Frame>,
    sent: u64,
    /// Those after `taken`.
    arrived: VecDeque<Frame>,
    taken: u64,
    /// Whether anything has come from the other end.
    pub has_heard: bool,
}

/// What the rest of the program holds of a conversation.
pub struct Ends {
    /// These two are in order, and wait for the reader at the other end.
    pub outgoing: Sender<Frame>,
    pub incoming: Receiver<Frame>,
    /// For signals and the like, which must pass input that nobody reads.
    pub urgent: UnboundedSender<Frame>,
}

impl Conversation {
    pub fn new(on_urgent: impl Fn(Frame) + Send + 'static) -> (Self, Ends) {
        let ((outgoing, to_send), (arrivals, incoming)) = (mpsc::channel(1), mpsc::channel(1));
        let (urgent, urgent_out) = mpsc::unbounded_channel();
        let conversation = Self {
            outgoing: Some(to_send),
            incoming: arrivals,
            urgent_out,
            urgent_in: Box::new(on_urgent),
            unacknowledged: VecDeque::new(),
            sent: 0,
            arrived: VecDeque::new(),
            taken: 0,
            has_heard: false,
        };
        (conversation, Ends { outgoing, incoming, urgent })
    }

    /// Goes on until the link breaks, and gives false, or until all senders are gone and all that they sent is taken. It is
    /// cancel safe.
    pub async fn over(&mut self, Link { sender, mut receiver }: Link) -> bool {
        let send = |frame: &Frame, acknowledged| _ = sender.send(Frame { acknowledged, ..frame.clone() });
        send(&Frame::default(), self.taken);
        self.unacknowledged.iter().for_each(|frame| send(frame, self.taken));
        while self.outgoing.is_some() || !self.unacknowledged.is_empty() {
            let has_room = self.outgoing.is_some() && self.unacknowledged.len() < WINDOW;
            tokio::select! {
                biased;
                Some(frame) = self.urgent_out.recv() => send(&frame, self.taken),
                room = self.incoming.reserve(), if !self.arrived.is_empty() => {
                    // What nobody reads any more is dropped.
                    room.ok().zip(self.arrived.pop_front()).into_iter().for_each(|(room, frame)| room.send(frame));
                    self.taken += 1;
                    send(&Frame::default(), self.taken);
                }
                frame = async { self.outgoing.as_mut()?.recv().await }, if has_room => match frame {
                    Some(frame) => {
                        self.sent += 1;
                        let frame = Frame { number: self.sent, ..frame };
                        send(&frame, self.taken);
                        self.unacknowledged.push_back(frame);
                    }
                    None => self.outgoing = None,
                },
                frame = receiver.next() => {
                    let Some(frame) = frame else { return false };
                    self.has_heard = true;
                    self.unacknowledged.retain(|sent| sent.number > frame.acknowledged);
                    if frame.number == self.taken + self.arrived.len() as u64 + 1 && self.arrived.len() < WINDOW {
                        self.arrived.push_back(frame);
                    } else if frame.stop || frame.signal != 0 || frame.window.is_some() {
                        (self.urgent_in)(frame);
                    }
                }
            }
        }
        true
    }
}

/// Sends all that `source` gives, until either end closes. It blocks.
pub fn pump(mut source: impl Read, is_stderr: bool, outgoing: &Sender<Frame>) {
    let mut buffer = vec![0; FRAME_BYTES];
    loop {
        let data = match source.read(&mut buffer) {
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            // A terminal whose processes are gone gives an error.
            Ok(0) | Err(_) => return,
            Ok(length) => buffer[..length].to_vec(),
        };
        if outgoing.blocking_send(Frame { data, is_stderr, ..Default::default() }).is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::SmallRng};

    use super::*;

    #[tokio::test]
    async fn every_frame_arrives_once_and_in_order_over_links_that_break() {
        let mut rng = SmallRng::seed_from_u64(1);
        let ((mut near, near_ends), (mut far, mut far_ends)) =
            (Conversation::new(drop), Conversation::new(drop));
        let sent: Vec<_> = (0..2000u32).map(|it| it.to_be_bytes().to_vec()).collect();
        let frames: Vec<_> =
            sent.iter().map(|data| Frame { data: data.clone(), ..Default::default() }).collect();
        tokio::spawn(async move {
            for frame in frames {
                near_ends.outgoing.send(frame).await.unwrap();
            }
        });
        let reading = tokio::spawn(async move {
            let mut all = Vec::new();
            while let Some(frame) = far_ends.incoming.recv().await {
                all.push(frame.data);
            }
            (all, far_ends.outgoing)
        });
        let mut links = 0;
        loop {
            // Each loses whatever is sent after some frames.
            let [(to_far, at_far), (to_near, at_near)] = [(); 2].map(|()| {
                let (sender, mut receiver) = mpsc::unbounded_channel();
                let frames = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
                (sender, frames.take(rng.random_range(1..60)).boxed())
            });
            links += 1;
            let (near, far) = (
                near.over(Link { sender: to_far, receiver: at_near }),
                far.over(Link { sender: to_near, receiver: at_far }),
            );
            if tokio::join!(near, far).0 {
                break;
            }
        }
        drop(far);
        assert!(links > 50);
        assert_eq!(reading.await.unwrap().0, sent);
    }
}
