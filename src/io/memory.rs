//! How much memory this process can have at most.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The least of the machine's memory with its swap, the limit of a container or a batch job, and
/// `ulimit`. Other programs are not counted, since they may end. The `mapped` bytes of inputs use up
/// address space.
pub fn limit(mapped: u64) -> u64 {
    of_ulimit(mapped).min(of_machine().unwrap_or(u64::MAX))
}

fn of_machine() -> Option<u64> {
    let (mut system, own) = (System::new().ok()?, sysinfo::get_current_pid().ok()?);
    system.refresh_memory();
    let nothing = ProcessRefreshKind::nothing().without_tasks();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, nothing);
    let group = system.process(own)?.cgroup_limits();
    Some(group.map_or(system.total_memory(), |it| it.total_memory) + system.total_swap())
}

#[cfg(unix)]
fn of_ulimit(mapped: u64) -> u64 {
    use rustix::process::{Resource, getrlimit};
    let [data, address_space] =
        [Resource::Data, Resource::As].map(|it| getrlimit(it).current.unwrap_or(u64::MAX));
    data.min(address_space.saturating_sub(mapped))
}

#[cfg(not(unix))]
fn of_ulimit(_: u64) -> u64 {
    u64::MAX
}
