# One broker. Its keys are made at the first start and lie on its volume, since it rewrites its credentials.
# `kubectl exec` reaches it through a socket, as an operator, and so makes the first tokens.
apiVersion: v1
kind: Service
metadata:
  name: allot-broker
  namespace: allot
spec:
  selector:
    app.kubernetes.io/name: allot-broker
  # There is no other broker to turn to, and one whose journal fails still says why, and has metrics.
  publishNotReadyAddresses: true
  ports:
    - name: allot
      port: 7411
      targetPort: allot
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: allot-broker
  namespace: allot
spec:
  serviceName: allot-broker
  # A second one would be another ledger, which would grant the same hardware again. ../ha has two that share one.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: allot-broker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: allot-broker
    spec:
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
      initContainers:
        - name: init
          image: allotment
          command:
            - sh
            - -ec
            # The tokens that it prints must not reach the log.
            - test -e /var/lib/allot/keys/allot.toml || allot init --dir /var/lib/allot/keys --host "$HOSTS" >/dev/null
          env:
            # Add the names by which machines outside the cluster reach the broker.
            - name: HOSTS
              value: allot-broker,allot-broker.allot,allot-broker.allot.svc,allot-broker.allot.svc.cluster.local
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: state
              mountPath: /var/lib/allot
      containers:
        - name: broker
          image: allotment
          args:
            - serve
            - --config=/var/lib/allot/keys/allot.toml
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
          # It is answered without TLS and without a token.
          readinessProbe:
            httpGet:
              path: /healthz
              port: allot
            periodSeconds: 5
          # Not /healthz: a restart does not mend a full disk, and the broker recovers by itself.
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
      volumes:
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    # Every grant waits for a sync, so choose a class of block storage that is quick at that.
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 10Gi
