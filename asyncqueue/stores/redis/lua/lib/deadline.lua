-- `queue.deadline` is no later than the first moment at which time alone changes something: a job
-- falls due or expires, a lock expires, a limited group reopens or a schedule ticks. An exchange
-- before that moment looks at none of those indexes. Whoever adds to one lowers the deadline, and
-- only Upkeep raises it.

function Deadline.lower(time)
  if time < queue.deadline then
    queue.deadline = time
    redis.call('HSET', K.meta, 'deadline', Util.text(time))
  end
end

function Deadline.reset(time)
  queue.deadline = math.min(time, Contract.FAR_FUTURE)
  redis.call('HSET', K.meta, 'deadline', Util.text(queue.deadline))
end
