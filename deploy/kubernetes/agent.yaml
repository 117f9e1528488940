# An agent on each node. Its pods wait for the Secret allot-join: see docs/operations/deployment.md.
#
# Kubernetes and Allotment do not know of each other's bookings. Give this a nodeSelector for the nodes that
# Allotment is to share out, or offer only a part of each with --cpus, --memory and --gpus.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: allot-agent
  namespace: allot
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: allot-agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: allot-agent
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # To see the node's processes, and its link's speed.
      hostPID: true
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      # For GPUs, where NVIDIA's runtime is not the default one:
      # runtimeClassName: nvidia
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      containers:
        - name: agent
          image: allotment
          args:
            - agent
            - --name=$(NODE_NAME)
            - --address=$(NODE_IP)
            - --state-dir=/var/lib/allot
            - --json
          env:
            - name: ALLOT_BROKER
              value: allot-broker.allot.svc:7411
            - name: ALLOT_JOIN_TOKEN
              valueFrom:
                secretKeyRef:
                  name: allot-join
                  key: token
            - name: NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: NODE_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.hostIP
            # NVIDIA's runtime then shows it every card, and books none.
            - name: NVIDIA_VISIBLE_DEVICES
              value: all
            - name: NVIDIA_DRIVER_CAPABILITIES
              value: utility
          # No limits: the agent would offer only as much as they leave it.
          resources:
            requests:
              cpu: 10m
              memory: 32Mi
          securityContext:
            # Kubernetes gives a host path, and capabilities, only to root.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            # The default profile lets a container signal only its own processes. This needs Kubernetes 1.30.
            appArmorProfile:
              type: Unconfined
            capabilities:
              drop: [ALL]
              # To end the work of an `allot run` whose supervisors were killed.
              add: [KILL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/allot
            - name: tmp
              mountPath: /tmp
      volumes:
        # The node's identity and certificate must outlast the pod.
        - name: state
          hostPath:
            path: /var/lib/allot-agent
            type: DirectoryOrCreate
        # Its file system is the scratch space on offer.
        - name: tmp
          emptyDir: {}
