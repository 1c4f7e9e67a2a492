# Turns a booted lab node into a Kubernetes node.
set -eu
number=$(hostname | tr -d n)
other=$((3 - number))
systemctl stop slurmd slurmctld

tar -xf /lab/runtime.tar -C /usr/local
modprobe -a overlay bridge veth
sysctl -q net.ipv4.ip_forward=1
ip route add "10.244.$other.0/24" via "192.0.2.$other"
# With no kube-proxy, the API server holds its service's address itself.
ip route add 203.0.113.1 via 192.0.2.254

mkdir -p /etc/cni/net.d /etc/containerd
cat > /etc/cni/net.d/pods.conflist <<END
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
  "ipam": {"type": "host-local", "subnet": "10.244.$number.0/24"}
}]}
END
cat > /etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:lab"
cni.bin_dir = "/usr/local/lib/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.SystemdCgroup = true
END
systemd-run --quiet --unit=containerd -p Type=notify -p TimeoutStartSec=300 -p Delegate=yes \
    -p LimitMEMLOCK=infinity containerd
for image in /lab/images/*.tar; do
    ctr --namespace k8s.io images import "$image"
done

cat > /etc/kubelet.yml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
cgroupDriver: systemd
resolvConf: ""
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
runtimeRequestTimeout: 10m
authentication: {x509: {clientCAFile: /lab/cluster.crt}}
END
systemd-run --quiet --unit=kubelet /usr/local/bin/kubelet --config=/etc/kubelet.yml \
    --kubeconfig="/lab/$(hostname).kubeconfig" --node-ip="192.0.2.$number"
