{{- if .Values.podDisruptionBudget.enabled }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "llmserve.name" . }}
  labels: {{- include "llmserve.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.podDisruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow  # a pod that cannot start must not hold up a node's drain
  selector:
    matchLabels: {{- include "llmserve.selector" . | nindent 6 }}
{{- end }}
