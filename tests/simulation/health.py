"""Hosts that fall silent, and the failover planner's verdicts on them."""

from opentwine.planning import failover

LOST_AFTER, BRAKE_SHARE, LOST_PER_MINUTE = 3, 0.4, 4


class Health:
    def __init__(self, region):
        self.region = region
        self._released_at, self._losses, self._braking = 0, [], False

    def _silent(self):
        return [name for name, host in self.region.hosts.items() if host.silent]

    def lose_hosts(self, _):
        random = self.region.random
        names = random.sample(sorted(self.region.hosts), random.choice([1, 1, 1, 1, 4]))
        for name in names:
            self.region.cut_off(name, power_off=random.choice([True, False]))
        return names

    def fence(self, _):
        for name in self._silent()[:1]:
            self.region.fence(name)

    def bring_back(self, _):
        away = [name for name in self._silent() if not self._is_handed_over(name)]
        for name in away[-self.region.random.choice([1, 4]) :]:
            self.region.reconnect(name)

    def release_brake(self, _):
        self._released_at = self.region.now

    def _is_handed_over(self, name):
        return any(drain.phase == "handed_over" for drain in self.region.hosts[name].drains)

    def heal(self):
        for name in self.region.hosts:
            self.region.reconnect(name)

    def step(self):
        region, now = self.region, self.region.now
        silent = [
            failover.Silent(name, now - host.seen_at, host.seen_at < self._released_at)
            for name, host in region.hosts.items()
            if host.silent and not host.lost and not self._is_handed_over(name)
        ]
        lately_lost = sum(at > max(now - LOST_AFTER, self._released_at) for at in self._losses)
        verdict = failover.judge(
            silent,
            lately_lost=lately_lost,
            fleet=len(region.hosts),
            allowance=LOST_PER_MINUTE - sum(at > now - 60 for at in self._losses),
            lost_after=LOST_AFTER,
            brake_share=BRAKE_SHARE,
            was_braking=self._braking,
        )
        self._braking = bool(verdict.brake)
        unreleased = {each.host for each in silent if not each.released}
        for name in verdict.lost:
            assert now - region.hosts[name].seen_at > LOST_AFTER, f"{name} is lost too soon"
            assert name not in unreleased or len(unreleased) < 3, "failover went through the brake"
            region.hosts[name].lost = True
            self._losses.append(now)
        region.seen["host lost"] += len(verdict.lost)
        region.seen["step under the brake"] += bool(verdict.brake)

    def check(self):
        lately = sum(at > self.region.now - 60 for at in self._losses)
        assert lately <= LOST_PER_MINUTE, f"{lately} hosts were declared lost in one minute"

    def unfinished(self):
        return [f"{name} is silent for good" for name in self._silent()]
