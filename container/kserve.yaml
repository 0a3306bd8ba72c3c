# Marula's image on KServe. Replace the image and the model, then: kubectl apply -f container/kserve.yaml
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: my-model
  annotations:
    serving.kserve.io/enable-prometheus-scraping: "true"
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
    # Knative gives up on a pod that is not ready after 10 minutes, which a large model can need.
    serving.knative.dev/progress-deadline: 3600s
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 3
    timeout: 600
    # To read a private bucket, name an account that Workload Identity ties to one that may.
    # serviceAccountName: marula
    containers:
      - name: kserve-container
        image: REGION-docker.pkg.dev/PROJECT/marula/marula:cuda
        ports:
          - containerPort: 8080
            protocol: TCP
        env:
          - name: MODEL_ID
            value: gs://BUCKET/my-model
          - name: MARULA_PORT
            value: "8080"
          # The routes of KServe's V1 protocol, which hold the service's name.
          - name: MARULA_HEALTH_ROUTE
            value: /v1/models/my-model
          - name: MARULA_PREDICT_ROUTE
            value: /v1/models/my-model:predict
          - name: HF_TOKEN
            valueFrom:
              secretKeyRef: {name: marula, key: hf-token, optional: true}
          - name: MARULA_API_KEY
            valueFrom:
              secretKeyRef: {name: marula, key: api-key, optional: true}
        # No liveness probe is needed: the server exits when it cannot recover.
        readinessProbe:
          httpGet: {path: /health, port: 8080}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
          limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
