"""Clients of etcd and PostgreSQL. They find the members in the diary, and remember each write that
one acknowledged."""

import itertools
import secrets
import select
from base64 import b64decode, b64encode
from contextlib import suppress

import httpx
import psycopg

PASSWORD = "campaign"


class _Writer:
    def __init__(self, diary, job):
        self.job, self.acknowledged, self.refused = job, {}, 0
        self._diary, self._numbers = diary, itertools.count()

    def write(self):
        number, members = next(self._numbers), self._diary.living(self.job)
        key, value = f"k{number:08}", secrets.token_hex(8)
        if members and self._put(members[number % len(members)], key, value):
            self.acknowledged[key] = value
        else:
            self.refused += 1

    def lost_writes(self):
        """Asks every member, each of which answers from its own copy."""
        members, findings = self._diary.living(self.job), []
        assert members, f"no member of {self.job} runs"
        for member in members:
            stored = self._read(member)
            if lost := [
                key for key, value in self.acknowledged.items() if stored.get(key) != value
            ]:
                findings.append(f"{self.job} {member.index} lacks {len(lost)}, first {lost[0]}")
        return findings


class EtcdWriter(_Writer):
    def __init__(self, diary, job):
        super().__init__(diary, job)
        self._http = httpx.Client(trust_env=False)

    def close(self):
        self._http.close()

    def _put(self, member, key, value):
        with suppress(httpx.HTTPError):
            self._call(member, "kv/put", {"key": _encode(key), "value": _encode(value)}, timeout=1)
            return True
        return False

    def _read(self, member):
        everything = {"key": _encode("k"), "range_end": _encode("l")}
        pairs = self._call(member, "kv/range", everything, timeout=30).get("kvs", [])
        return {_decode(pair["key"]): _decode(pair["value"]) for pair in pairs}

    def _call(self, member, path, body, timeout):
        answer = self._http.post(f"http://{member.address}/v3/{path}", json=body, timeout=timeout)
        return answer.raise_for_status().json()


class PostgresWriter(_Writer):
    """It stays with a member for as long as that takes its writes, even if another is promoted."""

    def __init__(self, diary, job):
        super().__init__(diary, job)
        self._connection = None

    def close(self):
        if self._connection:
            self._connection.close()
        self._connection = None

    def _put(self, member, key, value):
        with suppress(psycopg.Error):
            if not self._connection:
                self._connection = self._connect(member, "read-write")
                self._execute("CREATE TABLE IF NOT EXISTS writes (key text, value text)")
            self._execute(f"INSERT INTO writes VALUES ('{key}', '{value}')")
            return True
        self.close()
        return False

    def _execute(self, statement):
        """Gives up without cancelling: PostgreSQL acknowledges a commit whose wait is cancelled."""
        link = self._connection.pgconn
        link.send_query(statement.encode())
        while True:
            if link.is_busy():
                if not select.select([link.socket], [], [], 3)[0]:
                    raise psycopg.OperationalError("no answer")
                link.consume_input()
            elif (result := link.get_result()) is None:
                return
            elif result.status != psycopg.pq.ExecStatus.COMMAND_OK:
                raise psycopg.OperationalError(result.error_message)

    def _read(self, member):
        with self._connect(member, "any") as connection:
            return dict(connection.execute("TABLE writes").fetchall())

    def _connect(self, member, wanted):
        host, _, port = member.address.split(":")
        return psycopg.connect(
            host=host,
            port=port,
            target_session_attrs=wanted,
            user="postgres",
            password=PASSWORD,
            connect_timeout=2,
            autocommit=True,
        )


def _encode(text):
    return b64encode(text.encode()).decode()


def _decode(text):
    return b64decode(text).decode()
