# Once, with a PostgreSQL, MySQL or Redis URL:
#
#   kubectl create secret generic solocron --from-literal=store-url="$DATABASE_URL"
#
# For each deploy, in this folder:
#
#   solocron check --strict --config solocron.toml &&
#     kubectl create configmap solocron --from-file=solocron.toml --dry-run=client -o yaml | kubectl apply -f - &&
#     kubectl apply -f kubernetes.yaml &&
#     kubectl rollout status deployment/solocron
#
# If the rollout fails, run `kubectl rollout undo deployment/solocron`: a pod that is not ready still takes slots.
# The check is not an init container, where a warning would also keep an evicted pod from coming back.
# There is no persistent volume, since the store has all that must outlast a pod.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: solocron
spec:
  replicas: 2
  # An old pod is stopped only when a new one is ready. Meanwhile the store keeps the two from running the same slot.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  progressDeadlineSeconds: 180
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
      containers:
        - name: solocron
          image: registry.example.org/solocron # your own build of the Dockerfile
          env:
            - { name: SOLOCRON_FLEET, value: production }
            - name: SOLOCRON_LOCK_STORE
              valueFrom:
                secretKeyRef: { name: solocron, key: store-url }
          # Not a liveness or startup probe: those restart the container, which would fix no store outage.
          readinessProbe:
            exec:
              command: [solocron, status, --ready]
            periodSeconds: 10
            timeoutSeconds: 10
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            # Do not use subPath: such a mount never receives ConfigMap updates.
            - { name: table, mountPath: /etc/solocron }
      volumes:
        - name: table
          configMap: { name: solocron }
