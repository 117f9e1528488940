//! Keeps a cgroup from opening the GPUs that it was not granted. In cgroup v2, that takes a BPF program.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::libc;

use super::cgroup::Cgroup;
use crate::gpu::{Device, Wiring};

/// For character devices. The first that matches decides, and what none matches is allowed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rule {
    major: u32,
    minors: [u32; 2],
    allows: bool,
}

/// `None` unless the files of every card are known. A card that the node does not offer is denied too.
pub fn rules(wiring: &Wiring, granted: &[&str]) -> Option<Vec<Rule>> {
    let one = |allows| move |&Device { major, minor }: &Device| Rule { major, minors: [minor; 2], allows };
    let files = |is_granted| {
        let cards = wiring.cards.iter().filter(move |(id, _)| granted.contains(&id.as_str()) == is_granted);
        cards.flat_map(|(_, card)| &card.files).map(one(is_granted))
    };
    let rest = wiring.ranges.iter().map(|&(major, minors)| Rule { major, minors, allows: false });
    wiring.is_known().then(|| files(true).chain(files(false)).chain(rest).collect())
}

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    constant: u32,
}

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SET: u8 = 0xb7;
const SKIP_IF_EQUAL: u8 = 0x15;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const SKIP_IF_LESS: u8 = 0xa5;
const SKIP_IF_GREATER: u8 = 0x25;
const EXIT: u8 = 0x95;

/// It is called with a `bpf_cgroup_dev_ctx`: the access and the kind of device, then its major and its minor.
fn program(rules: &[Rule]) -> Vec<Instruction> {
    const CHARACTER_DEVICE: u32 = 2;
    let [result, context, kind, major, minor] = [0_u8, 1, 2, 3, 4];
    let of = |code, [target, source]: [u8; 2], offset, constant| {
        let registers =
            if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
        Instruction { code, registers, offset, constant }
    };
    let with = |code, register, offset, constant| of(code, [register, 0], offset, constant);
    let answer = |allows: bool| [with(SET, result, 0, allows.into()), with(EXIT, 0, 0, 0)];
    let mut program =
        Vec::from([(kind, 0), (major, 4), (minor, 8)].map(|(it, at)| of(LOAD_WORD, [it, context], at, 0)));
    program.extend([with(AND, kind, 0, 0xffff), with(SKIP_IF_EQUAL, kind, 2, CHARACTER_DEVICE)]);
    program.extend(answer(true));
    for rule in rules {
        program.push(with(SKIP_UNLESS_EQUAL, major, 4, rule.major));
        program.extend([
            with(SKIP_IF_LESS, minor, 3, rule.minors[0]),
            with(SKIP_IF_GREATER, minor, 2, rule.minors[1]),
        ]);
        program.extend(answer(rule.allows));
    }
    program.extend(answer(true));
    program
}

/// In place of the cgroup's last rules, and of those of the agent's cgroups above it. They outlast the agent.
pub fn restrict(cgroup: &Cgroup, rules: &[Rule]) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const CGROUP_DEVICE: i32 = 6;
    const ALLOW_OVERRIDE: i32 = 1;
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: u64,
        licence: u64,
    }
    let (program, dir) = (program(rules), File::open(&cgroup.0)?);
    let (instructions, licence) = (program.as_ptr() as u64, c"MIT".as_ptr() as u64);
    let load = Load { kind: PROG_TYPE_CGROUP_DEVICE, length: program.len() as u32, instructions, licence };
    // SAFETY: both pointers outlive the call, whose result is a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &load)?) };
    // SAFETY: these attributes hold no pointer.
    unsafe { bpf(PROG_ATTACH, &[dir.as_raw_fd(), loaded.as_raw_fd(), CGROUP_DEVICE, ALLOW_OVERRIDE]) }
        .map(drop)
}

/// # Safety
/// `attributes` must be the start of the command's `bpf_attr`, with pointers that are valid.
unsafe fn bpf<T>(command: i32, attributes: &T) -> io::Result<RawFd> {
    // SAFETY: the kernel reads only that many bytes, and what they point to.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>()) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as RawFd) }
}
