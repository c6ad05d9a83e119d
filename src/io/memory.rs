//! How much memory this process can have at most.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The smallest of RAM plus swap, the cgroup limit plus swap, `ulimit -d`, and `ulimit -v` less the
/// `mapped` bytes of the inputs. What other programs use is not subtracted, since they may end.
pub fn limit(mapped: u64) -> u64 {
    of_ulimit(mapped).min(of_machine().unwrap_or(u64::MAX))
}

fn of_machine() -> Option<u64> {
    let mut system = System::new().ok()?;
    let own = sysinfo::get_current_pid().ok()?;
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
