# Runs once as each node boots: network, Soft-RoCE, SSH and Slurm.
set -eu
number=$(hostname | tr -d n)

# Node names resolve to the management network only, as at most sites.
cat > /etc/hosts <<EOF
127.0.0.1 localhost
192.0.2.1 n1
192.0.2.2 n2
192.0.2.254 storage
EOF
modprobe virtio_net
ip address add "192.0.2.$number/24" dev eth0
ip address add "198.51.100.$number/24" dev eth1
ip link set eth0 up
ip link set eth1 up mtu 9000
modprobe rdma_rxe
rdma link add rxe0 type rxe netdev eth1

install -D -m 600 /lab/key.pub /root/.ssh/authorized_keys

cp /lab/slurm.conf /etc/slurm/
install -d -o slurm /var/spool/slurmctld
mkdir -p /var/spool/slurmd
[ "$number" != 1 ] || systemctl start --no-block slurmctld
systemctl start --no-block slurmd
