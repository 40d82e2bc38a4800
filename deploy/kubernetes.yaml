# kubectl create secret generic lozenge --from-literal=api-key=...
# kubectl apply -f deploy/kubernetes.yaml
#
# Each replica keeps its jobs on a volume of its own. Send requests to the service `lozenge`, and all
# calls about a job to one replica, such as lozenge-0.lozenge-replicas.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lozenge
spec:
  serviceName: lozenge-replicas
  replicas: 1
  selector:
    matchLabels: {app: lozenge}
  template:
    metadata:
      labels: {app: lozenge}
    spec:
      # The service's own variables would include LOZENGE_PORT=tcp://...
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 90
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
      containers:
        - name: lozenge
          image: lozenge:0.1.0  # built from the Dockerfile, and pushed to your registry
          env:
            - name: LOZENGE_API_KEY
              valueFrom:
                secretKeyRef: {name: lozenge, key: api-key}
            - {name: LOZENGE_LOG_FORMAT, value: json}
            # torch counts the node's cores, and not the pod's share of them.
            - name: OMP_NUM_THREADS
              valueFrom:
                resourceFieldRef: {resource: limits.cpu}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 6Gi}  # for a GPU: the CUDA image, and nvidia.com/gpu: 1
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 120Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: lozenge
spec:
  selector: {app: lozenge}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: v1
kind: Service
metadata:
  name: lozenge-replicas
spec:
  clusterIP: None
  selector: {app: lozenge}
  ports:
    - {name: http, port: 8000, targetPort: http}
