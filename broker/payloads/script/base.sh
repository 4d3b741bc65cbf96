# What every part uses: messages, exit statuses, clocks and commands with a time limit.
# Setup lines run in this shell, so every global of ours starts with "glidein_".

declare -rA glidein_status=(
  [fine]=0 [setup]=10 [node]=11 [validation]=12 [no_htcondor]=13 [checksum]=14 [token]=15 [never_joined]=16
  [htcondor]=17 [black_hole]=18 [token_expired]=19
)
readonly glidein_never=2147483647
glidein_files=$(cd "${PILOT_FILES:-.}" && pwd)
glidein_ending=(setup "the setup lines ended the glidein")
glidein_dir='' glidein_child=''
# A signal can arrive while a command's output is redirected.
exec {glidein_stdout}>&1 {glidein_stderr}>&2
# Some batch systems pass no PATH, and few pass the folder of condor_master.
export PATH=$PATH:/usr/sbin

say() { TZ=UTC0 printf '%(%FT%TZ)T glidein: %s\n' -1 "$*"; }
leave() { glidein_ending=("$1" "$2"); exit; }
last_line() { grep -ahE "${2:-.}" "$1" 2>/dev/null | tail -n 1 | tr -d '\000-\037' | cut -c 1-300; }
last_output() { last_line "$glidein_dir/output"; }
is_count() { [[ $1 =~ ^(0|[1-9][0-9]{0,14})$ ]]; }
attribute() { sed -n "/^$2 = /I{s///p;q}" "$1" 2>/dev/null; }

# A zombie takes signals, but is dead.
is_alive() {
  local stat=''
  read -r stat <"/proc/$1/stat"
  [[ ${stat##*) } != Z* ]] && kill -0 "$1"
} 2>/dev/null

# end_process PID SIGNAL SECONDS. It repeats the signal, since a process that is still starting may ignore it.
end_process() {
  local tick
  for ((tick = 0; tick < 50 * $3; tick++)); do
    ((tick % 50)) || kill "-$2" "$1"
    is_alive "$1" || return 0
    sleep 0.02
  done
  kill -KILL -- "$1" "-$1"
} 2>/dev/null

# Undoes whatever in the setup lines would change the meaning of this script.
reset_shell() {
  set +aefuvxCE +o pipefail +o posix
  shopt -u failglob nullglob nocasematch
  trap '' ERR DEBUG RETURN # If they were only reset, bash would restore them as this returns.
  unset IFS GLOBIGNORE
}

# lower VARIABLE VALUE: the smaller of the two stays. What is no count is ignored.
lower() { ! is_count "$2" || (($2 >= ${!1})) || printf -v "$1" %s "$2"; }

# Sets glidein_time, the Unix time, and glidein_age, in milliseconds on a clock that nobody sets.
read_clocks() {
  local uptime
  printf -v glidein_time '%(%s)T' -1
  IFS=' ' read -r uptime _ </proc/uptime
  uptime=$((10#${uptime/./} * 10))
  glidein_age=$((uptime - ${glidein_first_uptime:=$uptime}))
}
glidein_first_uptime=''
read_clocks
readonly glidein_start=$glidein_time

start_child() {
  timeout -k 5 "$@" </dev/null >"$glidein_dir/output" 2>&1 &
  glidein_child=$!
}

await_child() {
  wait "$glidein_child"
  local status=$?
  glidein_child=
  ((status == 124)) && echo "no answer in $1" >>"$glidein_dir/output"
  return "$status"
}

# Runs a command so that a signal interrupts the wait, and ends the command and its children.
with_timeout() {
  start_child "$@"
  await_child "$1"
}
