"""Compares the verdicts that integration/crosscheck exported to a folder with those of network-config-analyzer."""

# The analyzer has no type stubs.
# mypy: disable-error-code="import-not-found"

import contextlib
import io
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from nca.CoreDS.ConnectivityProperties import ConnectivityProperties
from nca.CoreDS.Peer import BasePeerSet, IpBlock, PeerSet
from nca.CoreDS.PortSet import PortSet
from nca.CoreDS.ProtocolSet import ProtocolSet
from nca.NetworkConfig.ResourcesHandler import ResourcesHandler
from nca.Utils.NcaLogger import NcaLogger

SHOWN = 20


@cache
def traffic(protocol: str, port: int) -> Any:
    ports = PortSet()
    ports.add_port(port)
    protocols = ProtocolSet.get_protocol_set_with_single_protocol(protocol)
    return ConnectivityProperties.make_conn_props_from_dict({"protocols": protocols, "dst_ports": ports})


class Analysis:
    """The analyzer numbers pods globally, so only the latest analysis is valid."""

    def __init__(self, manifests: Path) -> None:
        BasePeerSet.reset()
        # Its advice on the style of random policies would bury the result.
        with contextlib.redirect_stdout(io.StringIO()), patch.object(NcaLogger, "log_message"):
            config = ResourcesHandler().get_network_config(None, None, None, [str(manifests.resolve())])
            self.allowed = config.allowed_connections().all_allowed_conns
        self.pods = {pod.full_name(): pod for pod in config.peer_container.peer_set}
        self.by_pair: dict[tuple[str, str], Any] = {}

    def end(self, name: str) -> Any:
        return PeerSet({self.pods[name] if "/" in name else IpBlock(f"{name}/32")})

    def verdict(self, source: str, destination: str, protocol: str, port: str) -> str:
        if (source, destination) not in self.by_pair:
            ends = {"src_peers": self.end(source), "dst_peers": self.end(destination)}
            self.by_pair[source, destination] = self.allowed & ConnectivityProperties.make_conn_props_from_dict(ends)
        return "allowed" if self.by_pair[source, destination] & traffic(protocol, int(port)) else "denied"


def main(folder: Path) -> int:
    worlds = sorted(folder.glob("*.yaml"))
    agreed: Counter[str] = Counter()
    differences: list[tuple[Path, str]] = []
    for world in worlds:
        analysis = Analysis(world)
        for line in world.with_suffix(".verdicts").read_text().splitlines():
            *connection, ours = line.split()
            if (theirs := analysis.verdict(*connection)) == ours:
                agreed[ours] += 1
            else:
                differences.append((world, f"{' '.join(connection)}: we say {ours}, the analyzer says {theirs}"))
    for world, difference in differences[:SHOWN]:
        print(f"{world}: {difference}")
    print(
        f"{len(worlds) - len(dict(differences))} of {len(worlds)} worlds agree. Connections: "
        f"{agreed['allowed']} allowed by both, {agreed['denied']} denied by both, {len(differences)} disputed."
    )
    if not (agreed["allowed"] and agreed["denied"]):
        sys.exit("crosscheck: this proves nothing without both allowed and denied connections")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
