"""A settings file is read as its stack reads it. Open MPI is asked, and NCCL's rules are from its source."""

import os
import re
import subprocess

import pytest

from ibexporter.kernel import stack_files

# N stands for a setting's name, and OTHER for another's.
FORMS = {
    "plain": "N=tcp\n",
    "no last newline": "N=tcp",
    "spaces around the sign": "N = tcp\n",
    "trailing space": "N=tcp \t\n",
    "crlf": "# mine\r\n\r\nN=tcp\r\n",
    "space and crlf": "N=tcp \r\n",
    "cr": "N=tcp\rOTHER=x\r",
    "bom": "\ufeffN=tcp\n",
    "bom and comment": "\ufeff# N=self\nN=tcp\n",
    "indent": "  N=tcp\n",
    "indent after a setting": "OTHER=x\n\tN=tcp\n",
    "indented word": "N=tcp\n\n  self ; why\n",
    "indent after a section": "OTHER=x\n[a]\n  N=tcp\n",
    "hash after the value": "N=tcp # why\n",
    "semicolon after the value": "N=tcp ; why\n",
    "semicolon in the value": "N=tcp;why\n",
    "hash comment": "N=tcp\n # N=self\n",
    "hash comment with no newline": "N=tcp\n#N=self",
    "semicolon comment": "N=tcp\n;N=self\n",
    "slash comment": "N=tcp\n// N=self\n",
    "block comment": "N=tcp\n/*\nN=self\n*/\n",
    "quotes": 'N="tcp"\n',
    "colon": "N: tcp\n",
    "no sign": "N tcp\n",
    "export": "export N=tcp\n",
    "repeated": "N=tcp\nN=self\n",
    "option": "--mca N tcp # why\n",
    "quoted option": "-mca N 'tcp' \n",
    "no-break space": "N=tcp\xa0\n",
    "long line": f"N={' ' * 178}tcp,self\n",
}
# What `ucx_info -c` of UCX 1.13 and 1.20 prints, where that is not "tcp".
UCX_READS = {
    "cr": "tcp\rUCX_TLS=x",
    "indent after a setting": None,
    "indented word": "self ; why",
    "hash after the value": "tcp # why",
    "semicolon in the value": "tcp;why",
    "block comment": "self",
    "quotes": '"tcp"',
    "no sign": None,
    "export": None,
    "repeated": "self",
    "option": None,
    "quoted option": None,
    "no-break space": "tcp\xa0",
    "long line": "tcp,s",
}


def filled(form, name, other):
    return re.sub(r"N\b", name, FORMS[form]).replace("OTHER", other).encode()


def ours(prefix, data, name):
    return stack_files.parse(prefix, data).get(name, (None,))[0]


def output(home, *command, **environment):
    environment |= {"PATH": os.environ["PATH"], "HOME": str(home)}
    return subprocess.run(command, env=environment, cwd=home, capture_output=True, check=True).stdout.decode()


def open_mpi_reads(home, data):
    (home / ".openmpi").mkdir(exist_ok=True)
    (home / ".openmpi/mca-params.conf").write_bytes(data)
    # With no components to load, it answers in milliseconds.
    command = ("ompi_info", "--parsable", "--level", "9", "--param", "mtl", "all")
    said = output(home, *command, OMPI_MCA_mca_base_component_path=str(home))
    if f"param:mtl:source:file ({home}" not in said:
        return None
    return re.search("param:mtl:value:(.*)", said)[1]


@pytest.mark.needs("ompi_info")
@pytest.mark.parametrize("form", FORMS)
def test_open_mpi_agrees(tmp_path, form):
    data = filled(form, "mtl", "pml")
    assert ours(stack_files.OPEN_MPI, data, "OMPI_MCA_mtl") == open_mpi_reads(tmp_path, data)


@pytest.mark.parametrize("form", FORMS)
def test_ucx_agrees(form):
    data = filled(form, "UCX_NET_DEVICES", "UCX_TLS")
    assert ours(stack_files.UCX, data, "UCX_NET_DEVICES") == UCX_READS.get(form, "tcp")


@pytest.mark.parametrize(
    ("form", "value"),
    [
        ("no last newline", "tcp"),
        ("spaces around the sign", None),
        ("trailing space", "tcp \t"),
        ("crlf", "tcp\r"),
        ("bom", None),
        ("bom and comment", "tcp"),
        ("indent", None),
        ("hash after the value", "tcp # why"),
        ("quotes", '"tcp"'),
        ("export", None),
        ("repeated", "tcp"),
    ],
)
def test_nccl_trims_nothing(form, value):
    assert ours(stack_files.NCCL, filled(form, "NCCL_NET", "NCCL_IB_HCA"), "NCCL_NET") == value
