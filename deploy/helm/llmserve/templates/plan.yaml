{{- if .Values.plan }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "llmserve.name" . }}
  labels: {{- include "llmserve.labels" . | nindent 4 }}
# As bytes, so that the file arrives however it was saved.
binaryData:
  llmserve.yaml: {{ b64enc .Values.plan | quote }}
{{- end }}
