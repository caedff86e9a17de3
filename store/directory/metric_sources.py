"""The Prometheus servers that jobs may scale on. An address with a password is kept encrypted."""

from urllib.parse import urlsplit

from pydantic import SecretStr

from ...schemas.access import Caller
from ...schemas.errors import Conflict, NotFound
from ...schemas.tables.elastic import MetricSource
from ...schemas.views.metrics import SourceView
from ..db import Transaction, encryption
from . import homes


def label(source: MetricSource) -> bytes:
    return f"metric source {source.name} {source.url}".encode()


def _without_login(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def _view(source: MetricSource) -> SourceView:
    shown = source.model_dump(exclude={"sealed_url"}) | {"url": _without_login(source.url)}
    return SourceView.model_validate(shown)


def _save(tx: Transaction, key: SecretStr | None, source: MetricSource) -> None:
    # A region without a key keeps the password as release 0.1.0 did.
    if key and "@" in urlsplit(source.url).netloc:
        whole, source.url = source.url, _without_login(source.url)
        source.sealed_url = encryption.seal(tx, key, label(source), whole)
    tx.upsert(MetricSource, [source])


def add(tx: Transaction, caller: Caller, key: SecretStr | None, name: str, url: str) -> SourceView:
    caller.require_admin("name a metric source")
    source = MetricSource(name=name, url=url, author=caller.name, created_at=tx.now)
    _save(tx, key, source)
    view = _view(source)
    tx.record("metric_source.added", f"metric source {name} is {view.url}", author=caller.name)
    return view


def encrypt_passwords(tx: Transaction, key: SecretStr) -> None:
    """Encrypts those that release 0.1.0, or a server without a key, has stored."""
    encryption.lock(tx)
    query = "SELECT * FROM metric_sources WHERE strpos(url, '@') > 0 ORDER BY name FOR UPDATE"
    for source in tx.select(MetricSource, query):
        _save(tx, key, source)


def remove(tx: Transaction, caller: Caller, name: str) -> SourceView:
    caller.require_admin("remove a metric source")
    source = tx.get(MetricSource, name)
    if source is None:
        raise NotFound(f"there is no metric source {name}")
    users = (
        "SELECT j.name FROM jobs j JOIN revisions r ON (r.job, r.number) = (j.name, j.revision) "
        "WHERE NOT j.gone AND r.spec ? 'autoscale' "
        "AND r.spec -> 'autoscale' -> 'metric' ->> 'prometheus' = %(name)s LIMIT 1"
    )
    for each in homes.all_stores(tx):
        if user := each.value(users, name=name):
            raise Conflict(f"job {user} scales on the metric source {name}")
    tx.delete(MetricSource, [{"name": name}])
    tx.record("metric_source.removed", f"removed metric source {name}", author=caller.name)
    return _view(source)


def _all(tx: Transaction) -> list[MetricSource]:
    return tx.select(MetricSource, "SELECT * FROM metric_sources ORDER BY name")


def list_sources(tx: Transaction, caller: Caller) -> list[SourceView]:
    caller.require_reader()
    return list(map(_view, _all(tx)))


def urls(tx: Transaction, key: SecretStr | None) -> dict[str, str | None]:
    """Each address with its password, or None if this key cannot decrypt it."""

    def url_of(source: MetricSource) -> str | None:
        if source.sealed_url is None:
            return source.url
        return encryption.unseal(key, label(source), source.sealed_url) if key else None

    return {source.name: url_of(source) for source in _all(tx)}
