"""etcd, the API server, the controllers and the scheduler. They run natively, in the lab's namespace."""

import json
import secrets
import subprocess

from tests.deploy.test_chart import HELM, from_conda_forge
from tests.lab.cluster import ip
from tests.support.building import output
from tests.support.processes import end
from tests.support.waiting import wait_for

PACKAGES = [f"kubernetes-{part}=1.34.3" for part in ("server", "node", "client")] + ["etcd=3.4.16"]
ADDRESS = "203.0.113.1"  # that of the `kubernetes` service
USERS = {"admin": ("admin", "system:masters")} | {
    n: (f"system:node:{n}", "system:nodes") for n in ("n1", "n2")
}


class ControlPlane:
    def __init__(self, processes, directory, share):
        self._processes, self._directory, self._share = processes, directory, share
        self.programs = from_conda_forge(*PACKAGES)
        self._helm = from_conda_forge(HELM) / "helm"
        # One self-signed certificate is the authority, the server's, and its client's towards kubelets.
        self._key, self._certificate = directory / "cluster.key", share / "cluster.crt"
        self._as_admin = f"--kubeconfig={share}/admin.kubeconfig"

    def _write_credentials(self):
        output(
            *(
                "openssl",
                "req",
                "-x509",
                "-newkey",
                "rsa:2048",
                "-noenc",
                "-subj",
                "/O=system:masters/CN=lab",
            ),
            *("-addext", f"subjectAltName=IP:{ADDRESS}", "-addext", "keyUsage=digitalSignature,keyCertSign"),
            *("-keyout", self._key, "-out", self._certificate),
            stderr=subprocess.STDOUT,
        )
        with open(self._directory / "tokens.csv", "w") as tokens:
            for name, (user, group) in USERS.items():
                token = secrets.token_hex()
                print(token, user, name, group, sep=",", file=tokens)
                server = {"server": f"https://{ADDRESS}", "certificate-authority": self._certificate.name}
                config = {
                    "clusters": [{"name": "lab", "cluster": server}],
                    "users": [{"name": name, "user": {"token": token}}],
                    "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": name}}],
                    "current-context": "lab",
                }
                (self._share / f"{name}.kubeconfig").write_text(json.dumps(config))

    def _start(self, program, *arguments):
        with open(self._directory / f"{program}.log", "a") as log:
            return self._processes.start([self.programs / program, *arguments], stdout=log, stderr=log)

    def start(self):
        self._write_credentials()
        ip(f"address add {ADDRESS}/32 dev management")
        self._start("etcd", f"--data-dir={self._directory}/etcd")
        self.start_api_server()
        alone = self._as_admin, "--leader-elect=false", "--secure-port=0"
        self._start("kube-scheduler", *alone)
        # An emulated node can be late with its heartbeat.
        patient = "--node-monitor-grace-period=10m"
        self._start("kube-controller-manager", *alone, patient, f"--root-ca-file={self._certificate}")

    def start_api_server(self):
        key, certificate = self._key, self._certificate
        self._api_server = self._start(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--service-cluster-ip-range=203.0.113.0/24"),
            *(f"--bind-address={ADDRESS}", "--advertise-address=192.0.2.254", "--secure-port=443"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--kubelet-client-certificate={certificate}", f"--kubelet-client-key={key}"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=https://kubernetes.default.svc", "--allow-privileged"),
            *(f"--token-auth-file={self._directory}/tokens.csv", "--authorization-mode=Node,RBAC"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        wait_for(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, seconds=180, every=1)

    def stop_api_server(self):
        end(self._api_server)

    def attempt(self, *arguments, **options):
        command = (
            self.programs / "kubectl",
            self._as_admin,
            f"--cache-dir={self._directory}/cache",
            *arguments,
        )
        return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)

    def kubectl(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def create(self, *objects):
        self.kubectl("create", "--filename=-", input="".join(map(json.dumps, objects)))

    def pods(self, namespace, selector):
        return json.loads(self.kubectl("get", "pods", "-n", namespace, "-l", selector, "-o", "json"))["items"]

    def helm(self, *arguments):
        return output(self._helm, self._as_admin, *arguments)
