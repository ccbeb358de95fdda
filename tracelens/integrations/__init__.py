"""HolisticTraceAnalysis, imported only when it is used."""
