"""What to do about each Compose key that has no field in a job."""

from fnmatch import fnmatchcase

from ...schemas.mistakes import Location, closest

_NO_TUNING = "a task has a quota of CPU and a limit on memory, without swap: set resources"
_OWN_NAMESPACES = "a task has namespaces of its own: to share the host's, run it without an image"
_ONE_NETWORK = (
    "all jobs of an entitlement reach each other by name: to keep some apart, use two entitlements"
)

# The keys of a service, by their path below it. `*` stands for anything.
_SERVICE = {
    "annotations": "use labels",
    "attach": "read a task's output with `tw logs`",
    "blkio_config": "disk bandwidth is not limited: give the job hosts of its own if it needs them",
    "cgroup cgroup_parent ipc pid uts userns_mode": _OWN_NAMESPACES,
    "cpu_count cpu_percent cpu_period cpu_quota cpu_rt_period cpu_rt_runtime cpu_shares cpuset "
    "mem_swappiness memswap_limit oom_kill_disable oom_score_adj": _NO_TUNING,
    "credential_spec isolation": "hosts run Linux: remove it",
    "develop": "files are not watched: build a new image, and apply the job again",
    "devices device_cgroup_rules": (
        "a task can be given GPUs, but no other devices: run it without an image to use the host's"
    ),
    "dns dns_opt dns_search domainname": "names resolve as on the host: set up its resolver",
    "extra_hosts": "add these names to the hosts' /etc/hosts or to your DNS, or use the addresses",
    "external_links": "give the other job aliases, if it is in the same entitlement",
    "group_add": "set user to USER:GROUP, or add the user to the group in the image",
    "init": "the command is process 1: put an init such as tini into the image",
    "mac_address networks.*": "a task has no fixed address or interface: reach it by its name",
    "models": "run the model as a job, and give its address in env",
    "platform": "each host takes its own variant of the image: choose hosts with placement.require",
    "post_start": "run it from the image's entrypoint, or as a batch job with after",
    "pre_start.*": "an init step has the job's volumes, resources and capabilities: set them there",
    "pre_stop": "use the controller `builtin: probe` with a drain command",
    "privileged": "no task is privileged: list what it needs in capabilities.add",
    "pull_policy pull_refresh_after": "each new revision fetches the image and pins its digest",
    "runtime": "tasks run under runc: use an ordinary Linux image, and resources.gpu for GPUs",
    "security_opt": "every task has no-new-privileges and one seccomp filter: remove it",
    "shm_size": "/dev/shm counts towards resources.memory: raise that",
    "stdin_open tty": "a task has no terminal: use `tw exec` to run a command in it",
    "storage_opt": "set resources.disk",
    "sysctls": "set kernel settings in the entitlement's host profile",
    "ulimits": "limits are the same for every task: set resources.pids for processes",
    "use_api_socket": "there is no Docker here: give the task a token for the API, as a secret",
    "volumes_from": "each task has volumes of its own: put shared files into files or the image",
    "healthcheck.start_interval": "checks have one interval: shorten health.interval",
    "logging.*": "only the size and the number of log files can be set: see logs",
    "configs.* secrets.*": "the file belongs to the task's user: set user",
    "volumes.*": "a volume is a plain folder, without options: check that this will do",
    "deploy.endpoint_mode": "JOB:PORT reaches a healthy task, and JOB-INDEX:PORT one member",
    "deploy.restart_policy.*": "a service restarts without limit, and with a growing delay",
    "deploy.rollback_config": "a revert follows the job's update settings",
    "deploy.update_config.*": "a rollout fails with its first failed task: see update",
    "deploy.placement.preferences": "name the fault domains in placement.spread",
    "deploy.resources.*": "label the hosts that have it, and name the label in placement.require",
}
_PROJECT = {
    "version": "Compose ignores it too",
    "name": "to start each job's name with it, pass --prefix",
    "networks": _ONE_NETWORK,
    "models": _SERVICE["models"],
    "volumes.*.*": "a volume is a folder on its task's host: copy existing data into it",
    "secrets.*.* configs.*.*": "only the value is used: remove it",
    "volumes* secrets* configs*": "no imported service uses it",
}


def advice_for(location: Location) -> str:
    if str(location[-1]).startswith("x-"):
        return "it is an extension; its anchors are filled in where they are used"
    in_service = location[0] == "services"
    table, keys = (_SERVICE, location[2:]) if in_service else (_PROJECT, location)
    path = ".".join(str(key).replace(".", "_") for key in keys)
    advice = {pattern: text for patterns, text in table.items() for pattern in patterns.split()}
    for pattern, text in advice.items():
        if fnmatchcase(path, pattern):
            return text
    guess = closest(path, advice, cutoff=0.8)
    return "it is not a Compose key that is known here: " + (
        f"did you mean {guess}?" if guess else "check its spelling and indentation"
    )
