"""Where an installation keeps its files. The units in `deploy/systemd` name the same paths."""

from pathlib import Path

USER = "opentwine"
# The only way in to the embedded Temporal.
EMBEDDED_TEMPORAL = "127.0.0.1:7703"


class Layout:
    def __init__(self, root: Path = Path("/")) -> None:
        self.config = root / "etc/opentwine"
        self.control_env = self.config / "control.env"
        self.admin_env = self.config / "admin.env"
        self.tls = self.config / "tls"
        self.temporal_tls = self.config / "temporal"
        # Its presence turns the nightly backups off.
        self.no_backups = self.config / "no-backups"
        self.agent_env = self.config / "agent.env"
        self.agent_ca = self.config / "agent-ca.crt"
        self.data = root / "var/lib/opentwine"
        # It holds the socket too, so only the folder's owner and root can connect.
        self.postgres = self.data / "postgres"
        self.temporal = self.data / "temporal"
        self.backups = self.data / "backups"
        self.tools = root / "opt/opentwine-tools"
        self.units = root / "etc/systemd/system"

    def database_url(self, name: str = "opentwine") -> str:
        """Leads to the embedded PostgreSQL."""
        return f"postgresql://{USER}@/{name}?host={self.postgres}"
