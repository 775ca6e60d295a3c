#!lua flags=allow-oom
-- Lists the targets of the moves under way, and sets aside the moves that can't be read.
--
-- Out: targets

-- Nobody can tell whether the job has arrived. It stays here, where it can't run by itself.
local function set_aside(move, job)
  redis.call('HSET', K.damaged, move.id, move.text)
  redis.call('HDEL', K.moves, move.id)
  job = job or Records.placeholder(move.id)
  if not (Flag.drop(job, Flag.MOVING) or job.is_lost) then return end
  if State.is_final(job.state) then return Records.save({job}) end
  job.keep, job.pass_over = '', ''
  Errors.add(job, Build.DAMAGED_MOVE)
  Finished.add({job}, State.FAILED)
end

local targets, met = {}, {}
for _, move in ipairs(Moves.under_way()) do
  local job = Records.load(move.id)
  if not (move.number and job and Flag.has(job, Flag.MOVING)) then
    set_aside(move, job)
  elseif not met[move.target] then
    met[move.target], targets[#targets + 1] = true, move.target
  end
end
Notifications.send()
return targets
