# Two brokers that share an etcd of their own, in place of ../kubernetes/broker.yaml. Make their keys with
# `allot init --host` for both names below, add allot.toml from here and its files, and then:
#
#     kubectl -n allot create secret generic allot-keys --from-file=DIRECTORY
#
# Give agents and clients allot-broker-0.allot-broker.allot:7411,allot-broker-1.allot-broker.allot:7411.
apiVersion: v1
kind: Service
metadata:
  name: allot-broker
  namespace: allot
spec:
  # Each pod has a name of its own, and clients find the leader among them.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: allot-broker
  ports:
    - name: allot
      port: 7411
      targetPort: allot
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: allot-broker
  namespace: allot
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: allot-broker
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: allot-broker
  namespace: allot
spec:
  serviceName: allot-broker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: allot-broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: allot-broker
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  app.kubernetes.io/name: allot-broker
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: broker
          image: allotment
          args:
            - serve
            - --config=/etc/allot/allot.toml
            - --data-dir=/var/lib/allot/data
            - --socket=/tmp/allot.sock
            - --log-format=json
          env:
            - name: ALLOT_BROKER
              value: unix:/tmp/allot.sock
          ports:
            - name: allot
              containerPort: 7411
          # The port opens once the ledger is restored. This allows that an hour.
          startupProbe:
            tcpSocket:
              port: allot
            periodSeconds: 2
            failureThreshold: 1800
          # A standby is ready once it has caught up, so a rolling update always leaves one to take over.
          readinessProbe:
            httpGet:
              path: /healthz
              port: allot
            periodSeconds: 5
          # Not /healthz: a restart does not bring etcd back, and the broker recovers by itself.
          livenessProbe:
            tcpSocket:
              port: allot
          resources:
            requests:
              cpu: 500m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/allot
            - name: tmp
              mountPath: /tmp
            - name: keys
              mountPath: /etc/allot
              readOnly: true
      volumes:
        - name: keys
          secret:
            secretName: allot-keys
            defaultMode: 288 # 0440
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    # It holds reports. The ledger is in etcd.
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 1Gi
