# kubectl create configmap solocron --from-file=packaging/container/solocron.toml
# kubectl apply -f packaging/container/kubernetes.yaml
#
# Unlike a Deployment, a StatefulSet starts the new pod only when the old one has gone. More replicas need a lock_store.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: solocron
spec:
  replicas: 1
  serviceName: solocron
  selector:
    matchLabels: { app: solocron }
  template:
    metadata:
      labels: { app: solocron }
    spec:
      # Longer than shutdown_wait and kill_after in solocron.toml together.
      terminationGracePeriodSeconds: 630
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        # By default every mount would open the private files in the state folder to the group.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: solocron
          image: registry.example.org/solocron # your own build of the Dockerfile
          env:
            - { name: SOLOCRON_STATE_DIR, value: /state/solocron }
          # Not a liveness probe: a restart would end the runs, and fix neither a full disk nor a store.
          readinessProbe:
            exec:
              command: [solocron, status, --health]
            periodSeconds: 30
            timeoutSeconds: 10
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # With a subPath, edits to the ConfigMap would never arrive.
            - { name: table, mountPath: /etc/solocron }
            - { name: state, mountPath: /state }
      volumes:
        - name: table
          configMap: { name: solocron }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 1Gi }
