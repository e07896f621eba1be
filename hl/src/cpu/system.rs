//! What the operating system tells of the host.

pub(crate) fn model_name() -> Option<String> {
    field("/proc/cpuinfo", "model name")
}

pub(crate) fn total_memory() -> Option<usize> {
    memory("/proc/meminfo", "MemTotal")
}

/// The bytes that the system could give without swapping, within any limit of a container or of `ulimit`.
pub(crate) fn free_memory() -> Option<usize> {
    let limited = [room_under(libc::RLIMIT_AS as _, "VmSize"), room_under(libc::RLIMIT_DATA as _, "VmData")];
    let free = [memory("/proc/meminfo", "MemAvailable"), super::cgroup::free_memory()];
    free.into_iter().chain(limited).flatten().min()
}

/// What is left of a resource whose use the process's status calls `used`; none if it has no limit.
fn room_under(resource: libc::c_int, used: &str) -> Option<usize> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the result has a valid place. A failure leaves it as it is.
    unsafe { libc::getrlimit(resource as _, &mut limit) };
    let limit = Some(limit.rlim_cur).filter(|&limit| limit != libc::RLIM_INFINITY)?;
    Some(usize::try_from(limit).ok()?.saturating_sub(memory("/proc/self/status", used)?))
}

fn memory(file: &str, name: &str) -> Option<usize> {
    field(file, name)?.strip_suffix(" kB")?.parse::<usize>().ok()?.checked_mul(1024)
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}
