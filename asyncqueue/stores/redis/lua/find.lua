#!lua flags=no-writes
-- Reads jobs.
--
-- In:  whether to read bodies, then ids
-- Out: for each, {record, errors, progress, payload, result}, with nil for whatever is absent

local bodies, results, found = ARGV[1] == '1', ARGV[1] ~= '0', {}
for at = 2, #ARGV do
  local id = ARGV[at]
  local errors = redis.call('HGET', K.errors, id)
  if errors and not bodies then
    errors = string.sub(errors, 1, string.find(errors, '\n', 1, true) or 0)
  end
  found[at - 1] = {
    redis.call('HGET', K.jobs, id), errors, redis.call('HGET', K.progress, id),
    bodies and redis.call('HGET', K.payloads, id), results and redis.call('HGET', K.results, id),
  }
end
return found
