"""Switches a host to another profile, and rolls back if that fails. Every call blocks."""

import time
from pathlib import Path

from ...schemas.messages.host_steps import ApplyProfile
from ...schemas.pool import ProfileSpec
from ..files import write_atomically
from .boot import Boot
from .data_disk import DataDisk
from .kernel import Kernel, ProfileError
from .settings import PARTNERS, Setting, settings_of, sysctl_settings, write_settings
from .state import ProfileState, Reboot

_ERRORS = (ProfileError, OSError, ValueError)


class Switch:
    """A request reboots the host at most twice: once to apply, and once to roll back."""

    def __init__(
        self, file: Path, kernel: Kernel, boot: Boot, disk: DataDisk, reboot_timeout: float
    ) -> None:
        self._file = file
        self._kernel = kernel
        self._boot = boot
        self._disk = disk
        self._reboot_timeout = reboot_timeout
        self._unsaved = False
        saved = file.read_bytes() if file.exists() else b"{}"
        self.state = ProfileState.model_validate_json(saved)

    def begin(self, request: ApplyProfile) -> None:
        self.state.request, self.state.settled, self.state.failure = request, False, None
        self._save()

    def advance(self) -> bool:
        """Takes the next steps. Returns True once the profile is applied and `finish` is due."""
        state = self.state
        if self._unsaved:  # Retry a failed save first, or a restart would forget the next steps.
            self._save()
        if state.settled or state.request is None:
            return False
        if state.failure is None:
            try:
                return self._apply(state.request)
            except _ERRORS as error:
                self.fail(str(error))
        self._roll_back(state.request.generation)
        return False

    def finish(self) -> None:
        if self.state.request:
            self.state.applied, self.state.settled = self.state.request.profile, True
            self._save()

    def fail(self, reason: str) -> None:
        self.state.failure = reason
        self._save()

    def undo_drift(self) -> str | None:
        """Re-applies the profile without a reboot or a format. Returns what is still wrong."""
        profile, errors = self.state.applied, []
        for step in (
            self._disk.mount,
            lambda: self._apply_settings(profile),
            self._check_arguments_and_filesystem,
        ):
            try:
                step()
            except _ERRORS as error:
                errors.append(str(error))
        return "; ".join(errors) or None

    def _check_arguments_and_filesystem(self) -> None:
        profile = self.state.applied
        if missing := self._missing(profile):
            raise ProfileError(f"the kernel was booted without {' '.join(missing)}")
        if profile and profile.filesystem and self._disk.kind() != profile.filesystem:
            raise ProfileError(f"volumes are not on {profile.filesystem}")

    def _apply(self, request: ApplyProfile) -> bool:
        profile = request.profile
        self._disk.mount()
        kind = profile.filesystem if profile else None
        # Check what can be checked first, so that a typo does not cost a reboot.
        if profile:
            sysctl_settings(profile, self._kernel)
        if kind and self._disk.kind() != kind:
            self._disk.check(kind)
        if not self._set_arguments(profile, request.generation):
            return False
        self._apply_settings(profile)
        # Format last, because it is the only step that cannot be undone.
        self._set_filesystem(kind)
        return True

    def _roll_back(self, generation: int) -> None:
        state, errors = self.state, []
        try:
            self._apply_settings(state.applied)
            self._set_filesystem(state.applied.filesystem if state.applied else None)
        except _ERRORS as error:
            errors.append(str(error))
        try:
            if not self._set_arguments(state.applied, generation, repair=False):
                return
        except _ERRORS as error:
            errors.append(str(error))
        if errors:
            state.failure = f"{state.failure}; the rollback failed too: {'; '.join(errors)}"
        state.settled = True
        self._save()

    def _set_filesystem(self, kind: str | None) -> None:
        if kind and self._disk.kind() != kind:
            self._disk.format(kind)
            if self._disk.kind() != kind:
                raise ProfileError(f"the data filesystem is not {kind} after the format")

    def _apply_settings(self, profile: ProfileSpec | None) -> None:
        kernel, originals = self._kernel, self.state.originals
        settings = settings_of(profile, kernel)
        managed = {setting.path for setting in settings}
        managed |= {PARTNERS[path] for path in managed if path in PARTNERS}

        # Forget settings that have disappeared with their network interface or kernel module.
        # Keep those of an offline CPU, and restore them when it is back.
        unmanaged = [at for at in originals if at not in managed and kernel.exists(at)]
        released = [at for at in unmanaged if kernel.try_read(at) is not None]
        write_settings([Setting(f"/{at}", at, originals[at]) for at in released], kernel)
        kept = {at: originals[at] for at in originals if at in {*managed, *unmanaged} - {*released}}
        for path in managed - originals.keys():
            if (value := kernel.try_read(path)) is not None:
                kept[path] = value
        if kept != originals:
            self.state.originals = kept
            self._save()
        write_settings(settings, kernel)

    def _missing(self, profile: ProfileSpec | None) -> list[str]:
        running = self._boot.arguments() if _arguments(profile) else []
        return [word for word in _arguments(profile) if word not in running]

    def _set_arguments(
        self, profile: ProfileSpec | None, generation: int, *, repair: bool = True
    ) -> bool:
        """Reboots if the kernel arguments must change. Returns False until the reboot is over."""
        state = self.state
        if state.reboot:
            reboot = state.reboot
            booted = self._boot.id() != reboot.from_boot
            if not booted and time.time() - reboot.asked_at < self._reboot_timeout:
                return False
            # This is saved together with the outcome, so a crash cannot cause a second reboot.
            state.reboot = None
            if reboot.generation == generation:
                self._check_boot(profile, reboot, booted)
                return True

        missing = self._missing(profile)
        added = [word for word in _arguments(profile) if word in (*missing, *state.kernel_args)]
        if set(added) == set(state.kernel_args) and not (missing and repair):
            return True
        if not self._boot.possible:
            raise ProfileError("kernel arguments need a reboot command, and the agent has none")
        before = state.kernel_args
        state.kernel_args = added
        state.reboot = Reboot(
            generation=generation,
            from_boot=self._boot.id(),
            asked_at=time.time(),
            dropped=[word for word in before if word not in added],
        )
        self._save()
        try:
            self._boot.reboot(added, before)
        except ProfileError:
            state.kernel_args, state.reboot = before, None
            raise
        return False

    def _check_boot(self, profile: ProfileSpec | None, reboot: Reboot, booted: bool) -> None:
        if not booted:
            raise ProfileError(f"the host did not reboot within {self._reboot_timeout:.0f} s")
        if missing := self._missing(profile):
            raise ProfileError(f"the kernel came up without {' '.join(missing)}")
        if left := [word for word in reboot.dropped if word in self._boot.arguments()]:
            raise ProfileError(f"the kernel came up with {' '.join(left)} still set")

    def _save(self) -> None:
        self._unsaved = True
        write_atomically(self._file, self.state.model_dump_json().encode())
        self._unsaved = False


def _arguments(profile: ProfileSpec | None) -> list[str]:
    return " ".join(profile.kernel_args).split() if profile else []
