"""The system calls that a container may make. Any other fails with EPERM.

Left out are those that change the machine (modules, mounts, clocks, swap), those that make or enter
namespaces, and large parts of the kernel that services can do without (bpf, io_uring, keyrings,
perf events, userfaultfd). A capability that a job adds brings the calls that it is for.
"""

import errno
import socket
from collections.abc import Collection
from typing import Any

_FILES = """
    access chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 faccessat
    faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync
    flock fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 ioctl lchown link
    linkat lseek lstat mkdir mkdirat mknod mknodat newfstatat open openat openat2 pipe pipe2 pread64
    preadv preadv2 pwrite64 pwritev pwritev2 read readahead readlink readlinkat readv rename
    renameat renameat2 rmdir sendfile splice stat statfs statx symlink symlinkat sync
    sync_file_range syncfs tee truncate umask unlink unlinkat utime utimensat utimes vmsplice write
    writev cachestat chroot fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr
    llistxattr lremovexattr lsetxattr removexattr setxattr
"""
_WAITING = """
    epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait eventfd eventfd2 futex
    futex_requeue futex_wait futex_waitv futex_wake inotify_add_watch inotify_init inotify_init1
    inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit poll ppoll
    pselect6 select
"""
_MEMORY = """
    brk get_mempolicy madvise map_shadow_stack mbind membarrier memfd_create mincore mlock mlock2
    mlockall mmap mprotect mremap mseal msync munlock munlockall munmap pkey_alloc pkey_free
    pkey_mprotect remap_file_pages set_mempolicy
"""
_PROCESSES = """
    arch_prctl execve execveat exit exit_group fork get_robust_list getcpu getpgid getpgrp getpid
    getppid getpriority getrandom getrlimit getrusage getsid gettid ioprio_get ioprio_set pidfd_open
    prctl prlimit64 process_vm_readv process_vm_writev ptrace restart_syscall rseq
    sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam
    sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam
    sched_setscheduler sched_yield set_robust_list set_tid_address setpgid setpriority setrlimit
    setsid sysinfo uname vfork wait4 waitid
"""
_IDENTITY = """
    capget capset getegid geteuid getgid getgroups getresgid getresuid getuid landlock_add_rule
    landlock_create_ruleset landlock_restrict_self seccomp setfsgid setfsuid setgid setgroups
    setregid setresgid setresuid setreuid setuid
"""
_SIGNALS = """
    kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4
    tgkill tkill
"""
# adjtimex is safe to allow, because it can only read without CAP_SYS_TIME.
_TIME = """
    adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep getitimer gettimeofday
    nanosleep setitimer time timer_create timer_delete timer_getoverrun timer_gettime timer_settime
    timerfd_create timerfd_gettime timerfd_settime times
"""
_MESSAGES = """
    accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg recvmsg
    sendmmsg sendmsg sendto setsockopt shutdown socketpair mq_getsetattr mq_notify mq_open
    mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv msgsnd semctl semget semop
    semtimedop shmat shmctl shmdt shmget
"""
_FOR_CAPABILITY = {
    "BPF": "bpf",
    "DAC_READ_SEARCH": "name_to_handle_at open_by_handle_at",
    # Any family of socket, for packet sockets.
    "NET_RAW": "socket",
    "PERFMON": "perf_event_open",
    "SYSLOG": "syslog",
    "SYS_ADMIN": """bpf clone fanotify_init fanotify_mark fsconfig fsmount fsopen fspick mount
        mount_setattr move_mount open_tree perf_event_open pivot_root quotactl setdomainname
        sethostname setns umount2 unshare""",
    "SYS_BOOT": "reboot",
    "SYS_MODULE": "delete_module finit_module init_module",
    "SYS_NICE": "migrate_pages move_pages",
    "SYS_PACCT": "acct",
    "SYS_PTRACE": "kcmp pidfd_getfd process_madvise",
    "SYS_RAWIO": "ioperm iopl",
    "SYS_TIME": "clock_settime settimeofday",
    "SYS_TTY_CONFIG": "vhangup",
}
_NEW_NAMESPACE_FLAGS = 0x7E020000
_SOCKET_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
# Plain Linux, Linux without address randomisation, and the query for the current personality.
_PERSONALITIES = (0, 0x40000, 0xFFFFFFFF)


def default_filter(added_capabilities: Collection[str] = ()) -> dict[str, Any]:
    groups = [_FILES, _WAITING, _MEMORY, _PROCESSES, _IDENTITY, _SIGNALS, _TIME, _MESSAGES]
    groups += [_FOR_CAPABILITY.get(name, "") for name in added_capabilities]
    allowed = sorted(set(" ".join(groups).split()))
    conditional = [
        _allow("clone", op="SCMP_CMP_MASKED_EQ", value=_NEW_NAMESPACE_FLAGS, valueTwo=0),
        *(_allow("socket", op="SCMP_CMP_EQ", value=family) for family in _SOCKET_FAMILIES),
        *(_allow("personality", op="SCMP_CMP_EQ", value=value) for value in _PERSONALITIES),
    ]
    return {
        "defaultAction": "SCMP_ACT_ERRNO",
        "syscalls": [
            {"names": allowed, "action": "SCMP_ACT_ALLOW"},
            *(rule for rule in conditional if rule["names"][0] not in allowed),
            # A filter cannot see clone3's flags. On ENOSYS the C library falls back to clone.
            {"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": errno.ENOSYS},
        ],
    }


def _allow(name: str, **first_argument: str | int) -> dict[str, Any]:
    return {"names": [name], "action": "SCMP_ACT_ALLOW", "args": [{"index": 0, **first_argument}]}
