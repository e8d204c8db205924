# Sourced from the repository root: sets up a virtual environment and puts it on PATH.
#   TORCH_VERSION  the torch to install (default 2.13.0)
#   EXTRAS         the project's extras to install
#   VENV           where the environment lives; one that exists is reused
#   PYTHON         the interpreter that makes it (default python3)
TORCH_VERSION=${TORCH_VERSION:-2.13.0}
VENV=${VENV:-$PWD/.venv-torch-$TORCH_VERSION}
[ -x "$VENV/bin/python" ] || "${PYTHON:-python3}" -m venv "$VENV"
VENV=$(cd "$VENV" && pwd)
# The tests start hundreds of interpreters, and each would compile the same modules again.
unset PYTHONDONTWRITEBYTECODE
export PATH="$VENV/bin:$PATH"

stamp="$VENV/.installed-$(echo "$PWD $TORCH_VERSION $EXTRAS" | cat - pyproject.toml | cksum | tr ' ' -)"
if [ ! -e "$stamp" ]; then
  echo "Installing torch $TORCH_VERSION and the project into $VENV"
  python -m pip install --quiet --no-compile "torch==$TORCH_VERSION" --editable ".${EXTRAS:+[$EXTRAS]}"
  rm -f "$VENV"/.installed-*
  touch "$stamp"
fi
