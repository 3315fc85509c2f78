"""The installed TensorRT: finding it, hearing its errors and giving it the plugins."""

from trtgraft.hosts.host import Host, find_host, installed_hosts
from trtgraft.hosts.plugins import load_plugins

__all__ = ["Host", "find_host", "installed_hosts", "load_plugins"]
