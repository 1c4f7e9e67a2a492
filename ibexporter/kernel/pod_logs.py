"""The kubelet names each pod's log directory `<namespace>_<pod>_<uid>`, in a folder that only root may list."""

import re

from ibexporter.kernel.files import list_directory


def pod_name(directory: str, uid: str) -> tuple[str, str]:
    pattern = re.compile(rf"([a-z0-9-]+)_([a-z0-9.-]+)_{re.escape(uid)}")
    match = next(filter(None, map(pattern.fullmatch, list_directory(directory))), None)
    return (match[1], match[2]) if match else ("", "")
