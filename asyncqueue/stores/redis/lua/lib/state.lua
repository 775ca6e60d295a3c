-- A job's six states, as its record spells them.

State.WAITING = 'w'
State.SCHEDULED = 's'
State.ACTIVE = 'a'
State.COMPLETED = 'd'
State.FAILED = 'f'
State.CANCELLED = 'c'

function State.is_final(state)
  return state == State.COMPLETED or state == State.FAILED or state == State.CANCELLED
end
