apiVersion: v2
name: ibexporter
description: InfiniBand and RoCE metrics per port and per workload, with TCP fallback detection
version: 0.3.0
appVersion: 0.3.0
# For securityContext.appArmorProfile.
kubeVersion: ">=1.30.0-0"
