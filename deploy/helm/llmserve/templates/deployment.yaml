{{- include "llmserve.check" . }}
{{- $scheme := include "llmserve.scheme" . | upper }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "llmserve.name" . }}
  labels: {{- include "llmserve.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    rollingUpdate: {{- toYaml .Values.rollingUpdate | nindent 6 }}
  selector:
    matchLabels: {{- include "llmserve.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "llmserve.labels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        checksum/plan: {{ sha256sum .Values.plan | quote }}  # so that a new plan replaces the pods
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      # A Service named llmserve would put LLMSERVE_PORT=tcp://... among the server's own variables.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.drainSeconds 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- range $name := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with get $.Values $name }}
      {{ $name }}: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:  # pods on one node share its memory bandwidth
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "llmserve.selector" . | nindent 14 }}
      containers:
        - name: llmserve
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - up
            {{- if .Values.plan }}
            - /etc/llmserve/plan/llmserve.yaml
            {{- end }}
            {{- with .Values.model }}
            - {{ include "llmserve.word" (printf "--model=%s" .) }}
            {{- end }}
            - --host=0.0.0.0
            - --port=8000
            - --drain={{ int .Values.drainSeconds }}s
            - --log-format={{ .Values.logFormat }}
            {{- if .Values.apiKeys.secretName }}
            - --api-key-file=/etc/llmserve/api-keys/keys
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --tls-cert=/etc/llmserve/tls/tls.crt
            - --tls-key=/etc/llmserve/tls/tls.key
            {{- end }}
            {{- range .Values.args }}
            - {{ include "llmserve.word" . }}
            {{- end }}
          {{- if or .Values.hfToken.secretName .Values.env }}
          env:
            {{- if .Values.hfToken.secretName }}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ quote .Values.hfToken.secretName }}
                  key: {{ quote .Values.hfToken.key }}
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            {{- range list "requests" "limits" }}
            {{ . }}:
              cpu: {{ int $.Values.cpus | quote }}
              memory: {{ quote $.Values.memory }}
            {{- end }}
          # The port opens only once the instances have loaded.
          startupProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .Values.startupSeconds) 2 }}
          readinessProbe:
            httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Not /health, which fails while the server restarts an instance and holds its streams.
          livenessProbe:
            httpGet: {path: /metrics, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              sleep: {seconds: {{ int .Values.preStopSeconds }}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if .Values.bindMemory }}
              add: [SYS_NICE]
              {{- end }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.plan }}
            - {name: plan, mountPath: /etc/llmserve/plan, readOnly: true}
            {{- end }}
            {{- if .Values.apiKeys.secretName }}
            - {name: api-keys, mountPath: /etc/llmserve/api-keys, readOnly: true}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - {name: tls, mountPath: /etc/llmserve/tls, readOnly: true}
            {{- end }}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        - name: cache
          {{- if .Values.cache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.cache.existingClaim }}}
          {{- else }}
          emptyDir: { {{- with .Values.cache.sizeLimit }}sizeLimit: {{ quote . }}{{ end -}} }
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- if .Values.plan }}
        - name: plan
          configMap: {name: {{ include "llmserve.name" . }}}
        {{- end }}
        {{- if .Values.apiKeys.secretName }}
        - name: api-keys
          secret:
            secretName: {{ quote .Values.apiKeys.secretName }}
            defaultMode: 288  # 0440
            items: [{key: {{ quote .Values.apiKeys.key }}, path: keys}]
        {{- end }}
        {{- with .Values.tls.secretName }}
        - name: tls
          secret:
            secretName: {{ quote . }}
            defaultMode: 288  # 0440
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
