# Set the image and the model, then: kubectl apply -f docker/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollserve
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rollserve
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rollserve
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
        prometheus.io/path: /metrics
    spec:
      terminationGracePeriodSeconds: 70 # longer than preStop and shutdown_timeout together
      automountServiceAccountToken: false
      enableServiceLinks: false # A service named `serving` or `option` would add variables that look like settings.
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: rollserve
          image: rollserve:0.1.0
          args: [serve]
          env:
            - name: HF_MODEL_ID
              value: HuggingFaceTB/SmolLM2-135M-Instruct
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: huggingface, key: token, optional: true }
            - name: OPTION_MAX_ROLLING_BATCH_SIZE
              value: "32"
            - name: SERVING_SHUTDOWN_TIMEOUT
              value: "60"
            - name: SERVING_FAIL_FAST
              value: "true"
            - name: SERVING_MANAGEMENT_ADDRESS # out of other pods' reach
              value: http://127.0.0.1:8081
          ports:
            - name: http
              containerPort: 8080
          resources: # The server sizes its threads and its cache by the limits.
            limits:
              cpu: "4"
              memory: 4Gi
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          startupProbe: # Half an hour for a download. A load that stalls ends the server sooner.
            httpGet: { path: /ping, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: { path: /ping, port: http }
            periodSeconds: 5
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe: # /ping also fails while a crashed worker is replaced, so this must outlast a load.
            httpGet: { path: /ping, port: http }
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 20
          lifecycle:
            preStop: # New requests keep coming until the service has dropped the pod.
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - name: scratch
          emptyDir: {}
        - name: shared-memory
          emptyDir: { medium: Memory }
---
apiVersion: v1
kind: Service
metadata:
  name: rollserve
spec:
  selector:
    app.kubernetes.io/name: rollserve
  ports:
    - { name: http, port: 80, targetPort: http }
---
# Needs an adapter that offers Prometheus's series as pod metrics.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: rollserve
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: rollserve }
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: { name: rollserve_queue_depth }
        target: { type: AverageValue, averageValue: "4" }
    # With enough pods the queues are empty, and by that alone the autoscaler would take the pods away again.
    - type: Pods
      pods:
        metric: { name: rollserve_running_sequences }
        target: { type: AverageValue, averageValue: "24" }
