//! How runs inside one run divide its share among them.
//!
//! Each unit of the share stands for one byte of the outer run's file. An inner run locks the bytes of what it
//! uses, and the kernel unlocks them however that run ends.

use std::{
    fs::File,
    io,
    ops::Range,
    os::fd::{IntoRawFd, RawFd},
    path::Path,
};

use allotment_api::pb;
use allotment_resources::{GpuAmount, GpuMillis, GpuRequest};
use allotment_supervisor::lock_free_bytes;

use super::amounts::{Amounts, CPU};

const CARD: i64 = GpuMillis::CARD.0 as i64;

/// What an inner run has of the outer share, until it is dropped.
pub struct Claim {
    file: File,
    /// The first byte that stands for nothing so far.
    next: i64,
    pub amounts: Amounts,
    pub gpus: Vec<pb::GpuAllocated>,
    /// Other inner runs use something that this one could have had.
    pub is_contended: bool,
}

impl Claim {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).open(path)?;
        Ok(Self { file, next: 0, amounts: Amounts::default(), gpus: Vec::new(), is_contended: false })
    }

    /// A copy of its descriptor that the next child inherits.
    pub fn for_keeper(&self) -> io::Result<RawFd> {
        Ok(rustix::io::dup(&self.file)?.into_raw_fd())
    }

    /// Every run goes through the whole share in the same order, and so finds the same bytes.
    fn bytes(&mut self, units: i64) -> Range<i64> {
        let first = self.next;
        self.next = first.saturating_add(units);
        first..self.next
    }

    /// Of each resource, what is `asked` or else all that is `offered`. It tries `most_cpu` first.
    pub fn take_amounts(&mut self, offered: &Amounts, asked: &Amounts, most_cpu: i64) -> io::Result<()> {
        for (resource, &total) in &offered.0 {
            let (bytes, least) = (self.bytes(total), asked.get(resource).min(total));
            if least == 0 {
                continue;
            }
            let most = if *resource == CPU { most_cpu.clamp(least, total) } else { least };
            if lock_free_bytes(&self.file, bytes.clone(), most)? {
                self.amounts.add(resource, most);
            } else if least < most && lock_free_bytes(&self.file, bytes, least)? {
                self.amounts.add(resource, least);
            } else {
                self.is_contended = true;
            }
        }
        Ok(())
    }

    /// As many of the cards as are `asked`, or a part of one. `devices` describes them, if it is known.
    pub fn take_gpus(
        &mut self,
        offered: &[pb::GpuAllocated],
        asked: &GpuRequest,
        devices: &[pb::GpuDevice],
    ) -> io::Result<()> {
        let (wanted, mut is_any_busy) = (count(asked), false);
        for card in offered {
            let (bytes, device) =
                (self.bytes(card.millis.into()), devices.iter().find(|it| it.id == card.id));
            let millis = millis_of(asked, &device.cloned().unwrap_or_default());
            let millis = millis.filter(|&millis| millis <= card.millis.into() && self.gpus.len() < wanted);
            match millis {
                Some(millis) if lock_free_bytes(&self.file, bytes, millis)? => {
                    let memory_bytes =
                        i128::from(card.memory_bytes) * i128::from(millis) / i128::from(card.millis);
                    let (millis, memory_bytes) = (millis as i32, memory_bytes as i64);
                    self.gpus.push(pb::GpuAllocated { millis, memory_bytes, ..card.clone() });
                }
                Some(_) => is_any_busy = true,
                None => {}
            }
        }
        self.is_contended |= is_any_busy && self.gpus.len() < wanted;
        Ok(())
    }
}

/// How many cards it is for.
pub fn count(asked: &GpuRequest) -> usize {
    if let GpuAmount::Cards { count, .. } = asked.amount { count as usize } else { 1 }
}

/// How much of this card it would take, if the card suits it.
fn millis_of(asked: &GpuRequest, device: &pb::GpuDevice) -> Option<i64> {
    let part = |some: u64, all: i64| {
        let all = u128::try_from(all).ok().filter(|&all| all > 0)?;
        i64::try_from((u128::from(some) * CARD as u128 / all).max(1)).ok()
    };
    let suits = asked.accepts(&device.id, &device.model);
    match asked.amount {
        _ if !suits => None,
        GpuAmount::Cards { min_memory, .. } => {
            (min_memory.0 <= device.memory_bytes.unsigned_abs()).then_some(CARD)
        }
        GpuAmount::Fraction(millis) => part(millis.0, CARD),
        GpuAmount::Shares(shares) => part(shares, device.sharing?.max_shared_clients_per_gpu.into()),
        GpuAmount::Memory(bytes) => part(bytes.0, device.memory_bytes),
    }
}
