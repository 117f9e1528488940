apiVersion: v1
kind: Namespace
metadata:
  name: allot
  labels:
    # For the agents, which look at their hosts. The broker alone would pass "restricted".
    pod-security.kubernetes.io/enforce: privileged
