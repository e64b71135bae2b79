//! Memory that is registered with every NIC. Peers may read it and never write it.
//!
//! A region's addresses start at zero, so handles are offsets, and the NIC checks their bounds.

#![allow(unsafe_code)]

use std::{
    io,
    ops::Range,
    ptr::NonNull,
    sync::{Arc, Weak},
};

use memmap2::MmapMut;
use parking_lot::Mutex;
use rdma_sys::{ibv_access_flags, ibv_dereg_mr, ibv_mr, ibv_reg_mr_iova2};

use super::nic::{self, created};
use crate::Arena;

/// The arenas of this process's servers, so that a fetch into a pool needs no staging.
static ARENAS: Mutex<Vec<Weak<RegisteredArena>>> = Mutex::new(Vec::new());

pub struct Region {
    addresses: Range<usize>,
    /// The region's registration with each NIC.
    registrations: Vec<NonNull<ibv_mr>>,
}

// SAFETY: a registration is only read, until the one owner drops it.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// # Safety
    /// `memory` must stay mapped until the region is dropped.
    unsafe fn register(memory: Range<*mut u8>) -> io::Result<Self> {
        let addresses = memory.start.addr()..memory.end.addr();
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE
            | ibv_access_flags::IBV_ACCESS_REMOTE_READ
            | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING;
        let mut region = Self { addresses, registrations: Vec::new() };
        for nic in nic::all() {
            let (start, length) = (memory.start.cast(), region.addresses.len());
            // SAFETY: the domain is never freed, and the caller keeps the memory.
            let registered =
                unsafe { ibv_reg_mr_iova2(nic.domain.as_ptr(), start, length, 0, access.0) };
            region.registrations.push(created(registered)?);
        }
        Ok(region)
    }

    /// The local and the remote key on one NIC.
    pub fn keys(&self, nic: usize) -> (u32, u32) {
        // SAFETY: the registration lives as long as `self`.
        let registration = unsafe { self.registrations[nic].as_ref() };
        (registration.lkey, registration.rkey)
    }

    /// Where `bytes` lie in the region, if they do.
    pub fn offset_of(&self, bytes: &mut [u8]) -> Option<u64> {
        // The NIC writes through this address.
        let start = bytes.as_mut_ptr().expose_provenance();
        let is_inside = self.addresses.start <= start && start + bytes.len() <= self.addresses.end;
        is_inside.then(|| (start - self.addresses.start) as u64)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        for registration in &self.registrations {
            // SAFETY: this is its last use. It fails only while a memory window is bound to it.
            unsafe { ibv_dereg_mr(registration.as_ptr()) };
        }
    }
}

/// A pool's memory.
pub struct RegisteredArena {
    // Fields drop in order, so the region goes before its memory.
    pub region: Region,
    _memory: Arena,
}

impl RegisteredArena {
    /// Faults in and locks every page.
    pub fn new(memory: Arena) -> io::Result<Arc<Self>> {
        // SAFETY: `_memory` keeps the range mapped.
        let region = unsafe { Region::register(memory.address_range()) }?;
        let arena = Arc::new(Self { region, _memory: memory });
        let mut arenas = ARENAS.lock();
        arenas.retain(|known| known.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        Ok(arena)
    }

    pub fn containing(bytes: &mut [u8]) -> Option<Arc<Self>> {
        let mut arenas = ARENAS.lock().clone().into_iter().filter_map(|arena| arena.upgrade());
        arenas.find(|arena| arena.region.offset_of(bytes).is_some())
    }
}

/// Room for one round of the blocks of a caller, whose own buffers no NIC knows.
pub struct Staging {
    pub region: Region,
    pub memory: MmapMut,
}

impl Staging {
    /// Grows `staging` to hold `bytes`. Its pages are locked, so it starts no larger than needed.
    pub fn fit(staging: &mut Option<Self>, bytes: usize) -> io::Result<&mut Self> {
        if let Some(fitting) = staging.take().filter(|staging| staging.memory.len() >= bytes) {
            return Ok(staging.insert(fitting));
        }
        let mut memory = MmapMut::map_anon(bytes.next_power_of_two())?;
        // SAFETY: `memory` is dropped after `region`, and moving it does not move the mapping.
        let region = unsafe { Region::register(memory.as_mut_ptr_range()) }?;
        Ok(staging.insert(Self { region, memory }))
    }
}
