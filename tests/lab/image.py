"""Builds the disk image that the lab's nodes boot from, and caches it by its recipe."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from tests.support.building import PROJECT, output

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "ibexporter-lab"

# `sid` has Slurm 26.05, which names job cgroups by SLUID.
SUITE = os.environ.get("LAB_SUITE", "trixie")

KEYRING = "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg"

PACKAGES = """
    systemd-sysv udev dbus kmod iproute2 procps ethtool curl openssh-server busybox-static
    rdma-core ibverbs-providers perftest nfs-kernel-server
    slurmd slurmctld slurm-client munge openmpi-bin python3 python3-mpi4py python3-venv
""".split()  # noqa: SIM905

# Soft-RoCE counts bytes only in kernels newer than trixie's own.
KERNEL = {
    "trixie": ["linux-image-amd64/trixie-backports", "linux-base/trixie-backports"],
    "sid": ["linux-image-amd64"],
}

# Whatever is slow under emulation is done here, at native speed.
CUSTOMISE = """
python3 -m venv /opt/ibexporter
/opt/ibexporter/bin/pip install --quiet --no-index /wheels/*.whl
rm -r /wheels /etc/hostname
useradd --create-home --uid 2001 user1
useradd --create-home --uid 2002 user2
systemctl disable slurmd slurmctld nfs-server rpcbind rpcbind.socket
systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service getty.target
mkdir /lab
echo 'lab /lab 9p trans=virtio,version=9p2000.L,msize=262144 0 0' > /etc/fstab
cat > /etc/systemd/system/lab.service <<EOF
[Unit]
RequiresMountsFor=/lab
Before=ssh.service
[Service]
Type=oneshot
ExecStart=/bin/sh /lab/boot.sh
StandardOutput=journal+console
[Install]
WantedBy=multi-user.target
EOF
systemctl enable lab.service
"""

# Debian's initrd runs a systemd of its own, which takes as long as the rest of the boot. This one only mounts the disk.
INITRD = """
mkdir -p /initrd/dev /initrd/disk
cd /initrd
cp /usr/bin/busybox .
echo '#!/busybox sh' > init
modprobe --set-version "$(ls /lib/modules)" --show-depends --all virtio_blk ext4 > /tmp/modules
for module in $(awk '$1 == "insmod" && !seen[$2]++ {print $2}' /tmp/modules); do
    name=$(basename "$module" .xz)
    busybox xzcat "$module" > "$name"
    echo "/busybox insmod /$name" >> init
done
cat >> init <<EOF
/busybox mount -t devtmpfs none /dev
/busybox mount -t ext4 /dev/vda /disk
exec /busybox switch_root /disk /sbin/init
EOF
chmod +x init
find . | busybox cpio -o -H newc > /boot/initrd
"""


def mirror_arguments(suite):
    """The lab uses this machine's Debian mirror, with the options that the mirror needs."""
    mirror = output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    suites = [suite] if suite == "sid" else [suite, f"{suite}-backports"]
    options = output("apt-config", "dump", "Acquire::Check-Valid-Until", "Acquire::Check-Date")
    return [f"deb {mirror} {name} main" for name in suites], [
        KEYRING,
        *(f"--aptopt={o}" for o in options.splitlines()),
    ]


def build(target, dependencies):
    sources, apt_options = mirror_arguments(SUITE)
    root = target / "root"
    subprocess.run(
        [
            *("mmdebstrap", "--quiet", "--variant=apt", *apt_options),
            "--include=" + ",".join(PACKAGES + KERNEL[SUITE]),
            *(SUITE, root, *sources),
        ],
        env=os.environ | {"INITRD": "No"},
        check=True,
    )
    python = output("chroot", root, "python3", "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    output(*download, "--python-version", python.strip(), "--dest", root / "wheels", *dependencies)
    output("env", "-i", "PATH=/usr/sbin:/usr/bin", "chroot", root, "sh", "-ec", CUSTOMISE + INITRD)
    shutil.copy(next(root.glob("boot/vmlinuz-*")), target / "kernel")
    shutil.copy(root / "boot/initrd", target / "initrd")
    output("mke2fs", "-q", "-t", "ext4", "-d", root, target / "disk", "6G")
    shutil.rmtree(root)


def cached_image():
    """The directory holding `kernel`, `initrd` and `disk`."""
    dependencies = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    recipe = shlex.join([*PACKAGES, *KERNEL[SUITE], *dependencies, CUSTOMISE, INITRD])
    image = CACHE / f"{SUITE}-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}"
    if not image.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        for outdated in CACHE.glob(f"{SUITE}-*"):
            shutil.rmtree(outdated)
        partial = Path(tempfile.mkdtemp(prefix=f"{SUITE}-partial-", dir=CACHE))
        build(partial, dependencies)
        partial.rename(image)
    return image


if __name__ == "__main__":
    print(cached_image())
