"""Which of the features in `schemas/features.py` this host has."""

import shutil

from ..schemas.features import FEATURES, PART_IMAGES, PRIVATE_NETWORK, VOLUME_BACKUP, VOLUME_COPY
from ..schemas.inventory import HostFacts
from .network.check import missing_for_network
from .settings import AgentSettings


def missing_for_features(
    settings: AgentSettings, facts: HostFacts, containers_lack: list[str]
) -> dict[str, list[str]]:
    """For each feature that cannot work here, a sentence for each unmet requirement."""
    network_lacks = missing_for_network(facts.address or "", settings.network)
    lacks = {PRIVATE_NETWORK: containers_lack + network_lacks, PART_IMAGES: containers_lack}
    for feature, program in ((VOLUME_COPY, "rsync"), (VOLUME_BACKUP, "restic")):
        lacks[feature] = [] if shutil.which(program) else [f"{program} is not installed"]
    return {feature: missing for feature, missing in lacks.items() if missing}


def usable_features(missing: dict[str, list[str]]) -> list[str]:
    return [feature for feature in FEATURES if feature not in missing]
