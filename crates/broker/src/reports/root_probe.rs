//! Looks under the report root on a thread of its own, since the root may be on a network file system that hangs.
//! One request then waits for [`PATIENCE`], and no other until that look has ended.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;
use std::{io, thread};

use cap_std::ambient_authority;
use cap_std::fs::Dir;
use parking_lot::Mutex;

/// How long a request waits for a look at the root. A sound file system answers in microseconds.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct RootProbe(Mutex<Line>);

struct Line {
    questions: mpsc::Sender<PathBuf>,
    answers: mpsc::Receiver<io::Result<()>>,
    overdue: bool,
}

impl RootProbe {
    pub fn start(root: PathBuf) -> io::Result<Self> {
        let ((questions, asked), (answer, answers)) = (mpsc::channel::<PathBuf>(), mpsc::channel());
        thread::Builder::new().name("report-root".to_owned()).spawn(move || {
            for directory in asked {
                // A fault of the root itself is not the request's.
                let root = Dir::open_ambient_dir(&root, ambient_authority());
                let _ = answer.send(root.map_or(Ok(()), |root| root.open_dir(directory).map(drop)));
            }
        })?;
        Ok(Self(Line { questions, answers, overdue: false }.into()))
    }

    pub fn look(&self, directory: PathBuf) -> io::Result<()> {
        let mut line = self.0.lock();
        line.overdue = line.overdue && line.answers.try_recv().is_err();
        if line.overdue || line.questions.send(directory).is_err() {
            return Ok(());
        }
        let answer = line.answers.recv_timeout(PATIENCE);
        line.overdue = answer.is_err();
        answer.unwrap_or(Ok(()))
    }
}
