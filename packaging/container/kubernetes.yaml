# kubectl create configmap solocron --from-file=packaging/container/solocron.toml
# kubectl apply -f packaging/container/kubernetes.yaml
#
# Unlike a Deployment, a StatefulSet starts the new pod only when the old one has stopped. More replicas need a lock_store.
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
      # Must be longer than shutdown_wait plus kill_after in solocron.toml.
      terminationGracePeriodSeconds: 630
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        # By default every mount would give the group access to the private files in the state folder.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: solocron
          image: registry.example.org/solocron # your own build of the Dockerfile
          env:
            - { name: SOLOCRON_STATE_DIR, value: /state/solocron }
          # Not a liveness probe: a restart would stop the running jobs, and fix neither a full disk nor a store outage.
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
            # Do not use subPath: such a mount never receives ConfigMap updates.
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
