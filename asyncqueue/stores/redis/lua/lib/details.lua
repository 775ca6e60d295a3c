-- The values that come with some of a job's flags. K.details maps a flag and an id to one.
-- Whoever changes a job's flags here saves its record afterwards.

-- Returns false if the job has no such value.
function Details.get(job, flag)
  return job.flags ~= '' and Flag.has(job, flag) and redis.call('HGET', K.details, flag .. job.id)
end

-- Returns whether the flag is new.
function Details.set(job, flag, value)
  redis.call('HSET', K.details, flag .. job.id, value)
  return Flag.add(job, flag)
end

-- Returns whether the job had the flag.
function Details.drop(job, flag)
  if not Flag.drop(job, flag) then return false end
  redis.call('HDEL', K.details, flag .. job.id)
  return true
end

function Details.erase(jobs)
  local fields = {}
  for _, job in ipairs(jobs) do
    for flag in string.gmatch(job.flags, '[' .. Flag.WITH_DETAILS .. ']') do
      fields[#fields + 1] = flag .. job.id
    end
  end
  Util.bulk('HDEL', K.details, fields)
end

-- Someone has asked for a job that was there already. If that isn't its owner, it has none now.
-- Returns whether the job changed.
function Details.share(job, asker)
  local owner = Details.get(job, Flag.OWNER)
  return owner and owner ~= asker and Details.drop(job, Flag.OWNER)
end
