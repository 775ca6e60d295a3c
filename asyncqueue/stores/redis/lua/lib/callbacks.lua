-- A job's callbacks are kept in its details, with NUL between them.

-- Returns the state, the latest error's line and the result that a finished job's ending has.
local function how_it_ended(job)
  if job.state == State.COMPLETED then
    return 'completed', nil, job.result or redis.call('HGET', K.results, job.id)
  end
  return job.state == State.FAILED and 'failed' or 'cancelled', Errors.latest(job.id)
end

-- Posts an ending for each callback of these jobs. They have finished, or else are `gone`.
function Callbacks.notify(jobs, gone)
  local endings = {}
  for _, job in ipairs(jobs) do
    local callbacks = job.flags ~= '' and Details.get(job, Flag.CALLBACKS)
    if callbacks then
      local state, error_line, result = gone, nil, nil
      if not gone then state, error_line, result = how_it_ended(job) end
      for _, callback in ipairs(Util.split(callbacks)) do
        endings[#endings + 1] = Outbox.ending(callback, job.id, state, error_line, result)
      end
    end
  end
  Outbox.post(endings)
end

-- Gives a job a callback, unless it has that one. Returns whether the job must be saved.
function Callbacks.attach(job, callback)
  local callbacks = Details.get(job, Flag.CALLBACKS)
  if not callbacks then return Details.set(job, Flag.CALLBACKS, callback) end
  if not string.find('\0' .. callbacks .. '\0', '\0' .. callback .. '\0', 1, true) then
    Details.set(job, Flag.CALLBACKS, callbacks .. '\0' .. callback)
  end
  return false
end

-- The caller saves the job.
function Callbacks.drop(job, spent)
  local is_spent, kept = {}, {}
  for _, callback in ipairs(spent) do is_spent[callback] = true end
  for _, callback in ipairs(Util.split(Details.get(job, Flag.CALLBACKS) or '')) do
    if not is_spent[callback] then kept[#kept + 1] = callback end
  end
  if not kept[1] then return Details.drop(job, Flag.CALLBACKS) end
  Details.set(job, Flag.CALLBACKS, table.concat(kept, '\0'))
end

function Callbacks.add(id, callback)
  local job = Records.load(id)
  if not job then return Outbox.post({Outbox.ending(callback, id, 'deleted')}) end
  if Callbacks.attach(job, callback) then Records.save({job}) end
  if State.is_final(job.state) then
    Outbox.post({Outbox.ending(callback, id, how_it_ended(job))})
  end
end
