"""Why a job is slow or stuck, whatever its verdict."""
